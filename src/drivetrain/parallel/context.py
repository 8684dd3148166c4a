"""Context parallelism, as in Ulysses: each rank holds a contiguous shard of a microbatch's tokens.

An all_to_all turns sequence shards into head shards before attention, and another turns them back. So packing, shared
prefixes and sliding windows need no code of their own.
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
    """Replaces each layer's attention core with Ulysses attention over the group."""
    for module in list(model.modules()):
        if isinstance(module, Attention):
            heads = len(module.o_proj.in_range) // module.head_dim
            module.core = _UlyssesAttention(module.core.layer, heads, module.num_kv_groups, group, device)


class ContextShard:
    """This rank's tokens of a batch, and the targets among them.

    At a depth of multi-token prediction, each row gets the token that far ahead, and predicts that token's target.
    """

    def __init__(self, batch: Batch, group: Group, depth: int = 0) -> None:
        self.group, self.targets = group, len(batch.target_indices)
        length = len(batch.tokens) // group.size
        start, device = group.rank * length, batch.target_indices.device
        self.token_range = slice(start, start + length)
        self.tokens, self.positions = batch.tokens[self.token_range], batch.positions[self.token_range]
        self.target_indices = batch.target_indices
        self._places: Tensor | None = None
        places = np.arange(self.targets)
        if depth:
            later, places = batch.layout.mtp_inputs(depth)
            self.tokens = to_device(later[self.token_range], device)
        if depth or group.size > 1:
            owners = (batch.layout.target_indices[places] - depth) // length
            self._places = to_device(places[owners == group.rank], device)
            self.target_indices = batch.target_indices[self._places] - depth - start

    def local_values(self, values: Tensor) -> Tensor:
        """Selects this rank's entries from a tensor with a value for each of the batch's targets."""
        return values if self._places is None else values[self._places]

    def all_values(self, values: Tensor) -> Tensor:
        """Gathers all ranks' values, one for each of the batch's targets. A target that nothing predicts gets zero."""
        if self._places is None:
            return values
        padded = values.new_zeros(self.targets, *values.shape[1:]).index_copy(0, self._places, values)
        return self.group.all_reduce_forward(padded)


class _UlyssesAttention(AttentionCore):
    """Attention over all tokens for this rank's heads, between two all_to_alls."""

    def __init__(self, layer: int, heads: int, queries_per_kv: int, group: Group, device: torch.device) -> None:
        """`queries_per_kv` query heads share a key-value head."""
        super().__init__(layer)
        self.group, self.queries = group, [shard_range(heads, group.size, rank) for rank in range(group.size)]
        # Heads are numbered as q, k and v lie side by side.
        kv_heads, sent = heads // queries_per_kv, []
        for queries in self.queries:
            kv = _kv_heads(queries, queries_per_kv)
            sent.append([*queries, *(heads + head for head in kv), *(heads + kv_heads + head for head in kv)])
        self.gather = Gather(to_device(np.concatenate(sent), device), heads + 2 * kv_heads)
        self.sent = [len(part) for part in sent]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        size, heads, queries = self.group.size, self.sent[self.group.rank], len(self.queries[self.group.rank])
        by_head = self.gather(torch.cat([x.transpose(0, 1) for x in (q, k, v)]))
        mine = _transpose_blocks(self.group.all_to_all(by_head, self.sent, [heads] * size), size)
        kv_heads = (heads - queries) // 2
        attended = attend(self.layer, *mine.split([queries, kv_heads, kv_heads], 1))
        received = list(map(len, self.queries))
        return self.group.all_to_all(_transpose_blocks(attended, size), [queries] * size, received).transpose(0, 1)


def _kv_heads(queries: range, queries_per_kv: int) -> list[int]:
    """The key-value heads for these query heads. Unless each serves equally many, there is a copy for every query."""
    each = [query // queries_per_kv for query in queries]
    return sorted(set(each)) if len({each.count(key) for key in each}) == 1 else each


def _transpose_blocks(x: Tensor, blocks: int) -> Tensor:
    """Transposes [blocks * a, b, head_dim] to [blocks * b, a, head_dim]."""
    return x.unflatten(0, (blocks, -1)).transpose(1, 2).flatten(0, 1).contiguous()
