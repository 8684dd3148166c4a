"""The distributed optimizer's flat buffers (`dp_reshardable`), which record no names.

A rank's shards fill its buffer in reverse order of Megatron's modules. That order depends on the backend, so each
possible one is tried against the weights.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor

from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.parts import DELTA_PARTS, HEAD
from drivetrain.checkpoints.megatron.sharded_tensor import EMBEDDING, ShardedTensor
from drivetrain.model.canonical import Region, full_region, overlap, slices_in

BUCKET = re.compile(
    r"(?:chained_(?P<chain>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<group>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_.*\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>param|exp_avg|exp_avg_sq)"
)
Bucket = dict[str, ShardedTensor]  # flat, by kind

_ALIGNMENT = 64
_ATTENTION = ["dt_bias", "A_log", "in_proj", "conv1d", "out_norm", "out_proj", "core_attention", "linear_proj"]
_MLP = ["pre_mlp_layernorm", "router", "experts", "shared_experts", "linear_fc1", "linear_fc2"]
_LATENT = ["linear_q_proj", "linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"]
_LOCAL = ["input_layernorm", *_ATTENTION, "linear_qkv", *_LATENT, "q_layernorm", "k_layernorm", "kv_layernorm", *_MLP]
# Transformer Engine makes a norm a part of the linear layer that follows it.
_FUSED = {
    "input_layernorm": ("linear_qkv", "in_proj"),
    "q_layernorm": ("linear_q_up_proj",),
    "kv_layernorm": ("linear_kv_up_proj",),
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(?:self_attention\.|mlp\.)?(\w+)(.*)")
_DELTA_PART = re.compile(rf"(?<=in_proj\.weight)\.({'|'.join(DELTA_PARTS.values())})$")


class _Piece(NamedTuple):
    """A region of a weight, and where its values start in a bucket."""

    region: Region
    bucket: Bucket
    start: int


@dataclass
class FlatState:
    """The optimizer's state for one weight, as pieces of the ranks' buffers."""

    size: tuple[int, ...]
    pieces: dict[Region, _Piece] = field(default_factory=dict)

    def read(self, kind: str, rows: range | None) -> Tensor:
        """One kind of state for the whole weight, or for some of its rows."""
        wanted = (rows or range(self.size[0]), *full_region(self.size[1:]))
        tensor = torch.empty(list(map(len, wanted)))
        for region, bucket, start in self.pieces.values():
            if common := overlap(region, wanted):
                row = math.prod(map(len, region[1:]))
                first = start + (common[0].start - region[0].start) * row
                values = bucket[kind].read(range(first, first + len(common[0]) * row))
                tensor[slices_in(common, wanted)] = values.view(list(map(len, common)))
        return tensor


def mapped(
    flat: dict[str, ShardedTensor], weights: dict[str, ShardedTensor], args: Arguments
) -> dict[str, FlatState] | None:
    """Each weight's state, or None if no order of the parameters puts the start of every weight where it is found."""
    buffers = defaultdict[tuple[int, int, int], dict[int, Bucket]](lambda: defaultdict(dict))
    for key, tensor in flat.items():
        if match := BUCKET.fullmatch(key):
            chain, buffer, group, bucket = (int(match[name] or 0) for name in ("chain", "buffer", "group", "bucket"))
            buffers[chain, buffer, group][bucket][match["kind"]] = tensor
    apart = any(chain for chain, _, _ in buffers)  # the experts then have buffers of their own
    names = [
        name for name in weights if name.startswith(("embedding.", "decoder.", HEAD)) and "expert_bias" not in name
    ]
    for fused, grouped in product((True, False), repeat=2):
        order, states = _in_order(names, fused, grouped), {name: FlatState(weights[name].size) for name in names}
        ranks = _ranks(order, buffers, args, apart)
        if all(_fill(own, buckets, weights, states, rank) for own, buckets, rank in ranks):
            counts = {name: sum(math.prod(map(len, region)) for region in each.pieces) for name, each in states.items()}
            if all(count == math.prod(weights[name].size) for name, count in counts.items()):
                return states
    return None


def _in_order(names: list[str], fused: bool, grouped: bool) -> list[list[str]]:
    """The parameters as Megatron's modules list them, each as the tensors that it is saved in."""
    modules = {(match[1], match[2]) for match in map(_LAYER.fullmatch, names) if match}

    def place(name: str) -> tuple[float, ...]:
        last = float(name.endswith("bias"))
        if not (match := _LAYER.fullmatch(name)):
            return (-1 - (name == EMBEDDING),) if name.startswith("embedding.") else (math.inf, name == HEAD, last)
        layer, module, rest = match.groups()
        hosts = [host for host in _FUSED.get(module, ()) if fused and (layer, host) in modules]
        at = _LOCAL.index(hosts[0]) - 0.5 if hosts else _LOCAL.index(module)
        expert, matrix = int(rest.split(".")[1]) if module == "experts" else 0, ("fc1" in rest) + 2 * ("fc2" in rest)
        part = list(DELTA_PARTS.values()).index(found[1]) if (found := _DELTA_PART.search(name)) else 0
        return int(layer), at, *((matrix, last, expert) if grouped else (expert, matrix, last)), part

    return [list(parts) for _, parts in groupby(sorted(names, key=place), lambda name: _DELTA_PART.sub("", name))]


def _ranks(
    order: list[list[str]], buffers: dict[tuple[int, int, int], dict[int, Bucket]], args: Arguments, apart: bool
) -> Iterator[tuple[list[list[str]], list[Bucket], tuple[int, int]]]:
    """For each tensor and expert rank: its parameters, its buckets in all stages, and its tensor rank of how many."""
    tp, ep = args.tensor_model_parallel_size, args.expert_model_parallel_size
    for chain, size, expert_ranks in ((0, tp, 1), (1, args.expert_tensor_parallel_size or tp, ep))[: 1 + apart]:
        for rank, expert_rank in product(range(size), range(expert_ranks)):
            held = (args.num_experts or 0) // expert_ranks
            own = [parts for parts in order if not apart or _holder(parts[0], held) == (expert_rank if chain else None)]
            mine = (
                key
                for key in buffers
                if key[0] == chain and key[2] % (size * expert_ranks) == rank + size * expert_rank
            )
            stages = sorted(mine, reverse=True)  # by virtual stage and pipeline rank, the last first
            if not chain and len(stages) > 1 and [HEAD] not in own:  # the last stage's copy of a tied embedding
                own.append([EMBEDDING])
            yield own, [bucket for key in stages for _, bucket in sorted(buffers[key].items())], (rank, size)


def _holder(name: str, held: int) -> int | None:
    """The expert rank that has this tensor, if it is an expert's."""
    match = re.search(r"\.experts\.(\d+)\.", name)
    return int(match[1]) // held if match else None


def _fill(
    order: list[list[str]],
    buckets: list[Bucket],
    weights: dict[str, ShardedTensor],
    states: dict[str, FlatState],
    tensor_rank: tuple[int, int],
) -> bool:
    """Lays a rank's parameters into its buckets, and says whether each piece starts with its weight's values."""
    (rank, ranks), left, start = tensor_rank, list(buckets), 0
    for parts in reversed(order):
        if left and start >= left[0]["param"].size[0]:
            left, start = left[1:], 0
        for name in parts:
            saved = sorted(weights[name].places, key=lambda region: [side.start for side in region])
            for region in saved[rank::ranks] if len(saved) % ranks == 0 else saved:  # or it is replicated
                count = math.prod(map(len, region))
                if not (left and start + count <= left[0]["param"].size[0]):
                    return False
                first = range(region[0].start, region[0].start + (1 if region[1:] else len(region[0])))
                expected = weights[name].read(first)[(slice(None), *slices_in(region[1:]))].flatten()
                found = left[0]["param"].read(range(start, start + len(expected)))
                if not torch.equal(found.to(expected.dtype), expected):
                    return False
                states[name].pieces[region] = _Piece(region, left[0], start)
                start += count
        start += -start % _ALIGNMENT
    return (len(left) == 1 and start >= left[0]["param"].size[0]) or not (order or left)
