"""Moves shards of canonical tensors between any ranks, through the hosts' memory and a bounded amount at a time.

It uses no device's collectives, which would allocate for each pair of ranks when the device is at its fullest.
"""

import heapq
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from drivetrain.model.canonical import Region, TensorShard, full_region, slices_in
from drivetrain.parallel.group import Group, Value

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[str, tuple[int, ...]], Tensor]

_STEP_VALUES = 2**25  # that a rank receives at once, unless one tensor has more
_ALIGNMENT = 8  # bytes


def gather_tensors(
    world: Group,
    mine: Mapping[str, TensorShard],
    wanted: list[list[str]],
    sizes: Shapes,
    dtypes: Mapping[str, torch.dtype],
) -> Iterator[tuple[str, Tensor]]:
    """Yields the whole tensors that this rank wants, in their order. Every rank must run it to its end.

    `wanted` has each rank's names. Of `mine`, no part may be another rank's too. They travel in their `dtypes`.
    """
    if world.size == 1:
        yield from ((name, mine[name].view.to("cpu", dtypes[name])) for name in wanted[0])
        return
    for step in zip_longest(*(_batches(names, sizes) for names in wanted), fillvalue=[]):
        sent = [[(name, mine[name]) for name in names if name in mine] for names in step]
        whole = {name: torch.empty(sizes[name], dtype=dtypes[name]) for name in step[world.rank]}
        for name, shard in _exchange(world, sent, dtypes):
            whole[name][slices_in(shard.region)] = shard.view
        yield from whole.items()


def all_gather_tensors(world: Group, mine: Mapping[str, TensorShard], sizes: Shapes) -> dict[str, Tensor]:
    """Some small tensors, whole and in fp32 on every rank. Their bits are summed as integers, which changes none."""
    whole = {name: torch.zeros(size) for name, size in sizes.items()}
    for name, shard in mine.items():
        whole[name][slices_in(shard.region)] = shard.view
    world.all_reduce_each(tensor.view(torch.int32) for tensor in whole.values())
    return whole


def fill_together(
    world: Group, team: Sequence[int], mine: Mapping[str, TensorShard], sizes: Shapes, read: Read, threads: int
) -> None:
    """Fills this rank's shards of tensors that can only be made whole, as random ones are. Every rank must call it.

    One member of the `team` makes each tensor, and sends the others their shards.
    """
    maker, asked = _balanced(sizes, team), [dict[str, Region]() for _ in world.ranks]
    for name, shard in mine.items():
        is_whole = shard.region == full_region(sizes[name])
        asked[world.rank if is_whole else maker[name]][name] = shard.region
    orders: dict[str, dict[int, Region]] = defaultdict(dict)
    for rank, regions in enumerate(_all_to_all_object(world, asked)):
        for name, region in regions.items():
            orders[name][rank] = region

    names = sorted(orders, key=lambda name: -math.prod(sizes[name]))  # so that a step is as long on all ranks
    batches = list(_batches(names, sizes, threads))
    with ThreadPoolExecutor(threads) as pool:
        for step in range(int(world.host_max(np.array([len(batches)]))[0])):
            batch = batches[step] if step < len(batches) else []
            made = (pool.map if threads > 1 else map)(read, batch, [sizes[name] for name in batch])
            sent: list[list[tuple[str, TensorShard]]] = [[] for _ in world.ranks]
            for name, tensor in zip(batch, made, strict=True):
                for rank, region in orders[name].items():
                    sent[rank].append((name, TensorShard(region, tensor[slices_in(region)])))
            for name, shard in _exchange(world, sent, {}):
                mine[name].view.copy_(shard.view)


def _balanced(sizes: Shapes, ranks: Sequence[int]) -> dict[str, int]:
    """A rank for each tensor: the one with the fewest values so far. So any run of layers is shared evenly too."""
    loads, chosen = [(0, rank) for rank in sorted(ranks)], {}
    for name, size in sizes.items():
        load, chosen[name] = loads[0]
        heapq.heapreplace(loads, (load + math.prod(size), chosen[name]))
    return chosen


def _batches(names: list[str], sizes: Shapes, least: int = 1) -> Iterator[list[str]]:
    """The names in runs of at most `_STEP_VALUES`, or else of `least` tensors."""
    batch, values = list[str](), 0
    for name in names:
        if len(batch) >= least and values + math.prod(sizes[name]) > _STEP_VALUES:
            yield batch
            batch, values = [], 0
        batch.append(name)
        values += math.prod(sizes[name])
    if batch:
        yield batch


def _exchange(
    world: Group, sent: list[list[tuple[str, TensorShard]]], dtypes: Mapping[str, torch.dtype]
) -> Iterator[tuple[str, TensorShard]]:
    """Sends each rank its shards, in their `dtypes` or else their own, and gives those that this rank is sent."""
    own, sent = sent[world.rank], [[] if rank == world.rank else each for rank, each in enumerate(sent)]
    headers = [[(name, shard.region, dtypes.get(name, shard.view.dtype)) for name, shard in each] for each in sent]
    arriving = _all_to_all_object(world, headers)
    outgoing = torch.empty(sum(map(_length, headers)), dtype=torch.uint8)
    for (_, place), (_, shard) in zip(_views(outgoing, headers), chain(*sent), strict=True):
        place.view.copy_(shard.view)
    incoming = world.all_to_all(outgoing, list(map(_length, headers)), list(map(_length, arriving)))
    return chain(own, _views(incoming, arriving))


_Header = tuple[str, Region, torch.dtype]


def _length(headers: list[_Header]) -> int:
    """The bytes that these shards take in a buffer."""
    sizes = (math.prod(map(len, region)) * dtype.itemsize for _, region, dtype in headers)
    return sum(size + -size % _ALIGNMENT for size in sizes)


def _views(buffer: Tensor, headers: list[list[_Header]]) -> Iterator[tuple[str, TensorShard]]:
    start = 0
    for header in chain(*headers):
        name, region, dtype = header
        shape, end = list(map(len, region)), start + _length([header])
        yield name, TensorShard(region, buffer[start:end].view(dtype)[: math.prod(shape)].view(shape))
        start = end


def _all_to_all_object(world: Group, values: list[Value]) -> list[Value]:
    """Sends each rank its value, and gives the one from each."""
    pickled, ones = list(map(pickle.dumps, values)), [1] * world.size
    sent = list(map(len, pickled))
    received = world.all_to_all(torch.tensor(sent), ones, ones).tolist()
    content = world.all_to_all(torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8), sent, received).numpy()
    return [
        pickle.loads(content[end - size : end].data) for size, end in zip(received, accumulate(received), strict=True)
    ]
