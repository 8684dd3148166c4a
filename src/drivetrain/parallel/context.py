"""The context axis: each rank holds a run of a microbatch's tokens.

For attention the ranks trade those for all the tokens of some heads (Ulysses), so packing, shared prefixes and
sliding windows need nothing of their own.
"""

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.packing import Batch, to_device
from drivetrain.kernels.elementwise import Gather
from drivetrain.model.attention import AttentionFn
from drivetrain.model.decoder import Attention, AttentionCore, Decoder
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group


def apply_cp(model: Decoder, group: Group, device: torch.device) -> None:
    for module in list(model.modules()):
        if isinstance(module, Attention):
            heads = len(module.o_proj.in_range) // module.head_dim
            module.core = _SplitAttention(module.core.layer, heads, module.group, group, device)


class ContextShard:
    """This rank's tokens of a batch, and the targets among them.

    At a depth of multi-token prediction, each row gets the token that far ahead, and predicts that token's target.
    """

    def __init__(self, batch: Batch, group: Group, depth: int = 0) -> None:
        self.group, self.targets, length = group, len(batch.target_indices), len(batch.tokens) // group.size
        start, device = group.rank * length, batch.target_indices.device
        self.token_range = slice(start, start + length)
        self.tokens, self.positions, self.target_indices = (
            batch.tokens[self.token_range],
            batch.positions[self.token_range],
            batch.target_indices,
        )
        self._places: Tensor | None = None
        places = np.arange(self.targets)
        if depth:
            later, places = batch.layout.mtp_inputs(depth)
            self.tokens = to_device(later[self.token_range], device)
        if depth or group.size > 1:
            self._places = to_device(
                places[(batch.layout.target_indices[places] - depth) // length == group.rank], device
            )
            self.target_indices = batch.target_indices[self._places] - depth - start

    def local_values(self, values: Tensor) -> Tensor:
        """From a value for each of the batch's targets to one for each of this rank's."""
        return values if self._places is None else values[self._places]

    def all_values(self, values: Tensor) -> Tensor:
        """The reverse, as a loss needs them. A target that nothing predicts gets zero."""
        if self._places is None:
            return values
        return self.group.all_reduce_forward(
            values.new_zeros(self.targets, *values.shape[1:]).index_copy(0, self._places, values)
        )


class _SplitAttention(AttentionCore):
    def __init__(self, layer: int, heads: int, per_key: int, group: Group, device: torch.device) -> None:
        """`per_key` query heads share a key-value head."""
        super().__init__(layer)
        self.group, self.queries = group, [shard_range(heads, group.size, rank) for rank in range(group.size)]
        # Heads are numbered as q, k and v lie side by side.
        sent = [
            [*queries, *(first + key for first in (heads, heads + heads // per_key) for key in _keys(queries, per_key))]
            for queries in self.queries
        ]
        self.gather = Gather(to_device(np.concatenate(sent), device), heads + 2 * (heads // per_key))
        self.sent = [len(part) for part in sent]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        size, heads, queries = self.group.size, self.sent[self.group.rank], len(self.queries[self.group.rank])
        by_head = self.gather(torch.cat([x.transpose(0, 1) for x in (q, k, v)]))
        mine = _swap(self.group.all_to_all(by_head, self.sent, [heads] * size), size)
        keys = (heads - queries) // 2
        mixed = attend(self.layer, *mine.split([queries, keys, keys], 1))
        return self.group.all_to_all(_swap(mixed, size), [queries] * size, list(map(len, self.queries))).transpose(0, 1)


def _keys(queries: range, per_key: int) -> list[int]:
    """The key-value heads for these query heads. Unless each serves equally many, there is a copy for every query."""
    each = [query // per_key for query in queries]
    return sorted(set(each)) if len({each.count(key) for key in each}) == 1 else each


def _swap(x: Tensor, blocks: int) -> Tensor:
    """From [blocks * a, b, head_dim] to [blocks * b, a, head_dim]."""
    return x.unflatten(0, (blocks, -1)).transpose(1, 2).flatten(0, 1).contiguous()
