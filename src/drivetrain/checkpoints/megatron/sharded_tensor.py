"""A tensor of one layer and expert, which is put together from the shards that the ranks saved."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import combinations

import torch
from torch import Tensor

from drivetrain.checkpoints.megatron.pickles import LazyTensor
from drivetrain.errors import InputError
from drivetrain.model.canonical import Region, full_region, overlap, slices_in

EMBEDDING = "embedding.word_embeddings.weight"

_READERS = 4

# Each spelling on the left, of a version, a backend or a fork, means the one on the right.
_SPELLINGS = [
    (r"^(module\.)+", ""),
    (r"self_attention\.(linear_qkv|in_proj)\.layer_norm_", "input_layernorm."),
    (r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"(mlp\.)?shared_mlp\.", "mlp.shared_experts."),
    (r"experts\.(local_)?experts\.", "experts."),
    (r"experts\.(linear_fc\d)\.(weight|bias)(\d+)$", r"experts.\3.\1.\2"),
]


def standard_name(key: str) -> str:
    """A tensor's name in one spelling for all versions and backends."""
    for pattern, spelling in _SPELLINGS:
        key = re.sub(pattern, spelling, key)
    return key


@dataclass
class ShardedTensor:
    """A tensor whose shards lie in a checkpoint's files."""

    size: tuple[int, ...]
    dtype: torch.dtype
    places: dict[Region, Callable[[], LazyTensor]] = field(default_factory=dict)
    """The shard for each region. It may have more axes than that region, in front, each of length one."""

    def check(self, name: str) -> None:
        """Refuses shards that overlap or leave a gap."""
        inside = all(overlap(region, full_region(self.size)) == region for region in self.places)
        apart = not any(overlap(*pair) for pair in combinations(self.places, 2))
        count = sum(math.prod(map(len, region)) for region in self.places)
        if not (inside and apart and count == math.prod(self.size)):
            raise InputError(f"the saved pieces of {name} do not make up its shape {list(self.size)}")

    def read(self, rows: range | None = None) -> Tensor:
        """The whole tensor, or some of its rows."""
        wanted = (rows or range(self.size[0]), *full_region(self.size[1:]))
        tensor = torch.empty(list(map(len, wanted)), dtype=self.dtype)

        def paste(region: Region) -> None:
            if common := overlap(region, wanted):
                stored, own = self.places[region](), tuple(range(s.start, s.stop) for s in slices_in(common, region))
                front = len(stored.size) - len(region)
                stored.part(*[range(1)] * front, *own).read_into(tensor[slices_in(common, wanted)][(None,) * front])

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(paste, self.places))
        return tensor


def concatenated(parts: list[ShardedTensor], axis: int = 0) -> ShardedTensor:
    """The parts one after another, along an axis."""
    size, places = list(parts[0].size), {}
    size[axis] = 0
    for part in parts:
        for region, shard in part.places.items():
            moved = range(region[axis].start + size[axis], region[axis].stop + size[axis])
            places[*region[:axis], moved, *region[axis + 1 :]] = shard
        size[axis] += part.size[axis]
    return ShardedTensor(tuple(size), parts[0].dtype, places)
