"""Context parallelism, as in Ulysses: each rank holds a contiguous shard of a microbatch's tokens.

An all_to_all turns sequence shards into head shards before attention or DeltaNet, and another turns them back. So
packing, shared prefixes and sliding windows need no code of their own.
"""

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.data.packing import PackedBatch, to_device
from drivetrain.kernels.elementwise import Gather
from drivetrain.model.backbone import ModelInputs
from drivetrain.model.decoder import Decoder
from drivetrain.model.mixers.attention import Attention, AttentionCore
from drivetrain.model.mixers.deltanet import DeltaCore, DeltaNet, channels_of
from drivetrain.model.mixers.latent import LatentAttention
from drivetrain.model.mixers.mixer import HeadShare
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group


def apply_cp(model: Decoder, group: Group, device: torch.device) -> None:
    """Replaces each mixer's core with one that takes all tokens for some heads, in the group or in any subgroup."""
    groups = [each for each in (*group.subgroups, group) if each.size > 1]
    for mixer in (block.mixer for block in model.blocks):
        assert isinstance(mixer, DeltaNet | Attention | LatentAttention)
        cores: dict[int, nn.Module] = {1: mixer.core}
        for each in groups:
            if isinstance(mixer, DeltaNet):
                cores[each.size] = _UlyssesDelta(mixer, each, device)
            else:
                cores[each.size] = _UlyssesAttention(mixer.core.layer, mixer.share, each, device)
        mixer.add_module("core", _CoreBySize(cores))


class _CoreBySize(nn.Module):
    """Runs the core for the size of a batch's context group. The batch says it, so recomputation finds it again."""

    def __init__(self, cores: dict[int, nn.Module]) -> None:
        super().__init__()
        self.cores = cores

    def forward(self, batch: ModelInputs, *tensors: Tensor | None) -> Tensor:
        return self.cores[batch.context_size](batch, *tensors)


class ContextShard:
    """This rank's tokens of a batch, and the targets among them.

    At a depth of multi-token prediction, each row gets the token that far ahead, and predicts that token's target.
    """

    def __init__(self, batch: PackedBatch, group: Group, depth: int = 0) -> None:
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

    def __init__(self, layer: int, share: HeadShare, group: Group, device: torch.device) -> None:
        heads, kv_heads = len(share.heads), len(share.kv_heads)
        self.group, self.queries = group, [shard_range(heads, group.size, rank) for rank in range(group.size)]
        super().__init__(layer, share.heads[self.queries[group.rank].start : self.queries[group.rank].stop])
        sent = []
        for queries in self.queries:  # heads are numbered as q, k and v lie side by side
            kv = _kv_heads(queries, heads // kv_heads)
            sent.append([*queries, *(heads + head for head in kv), *(heads + kv_heads + head for head in kv)])
        self.gather = Gather(to_device(np.concatenate(sent), device), heads + 2 * kv_heads)
        self.sent = [len(part) for part in sent]

    def forward(
        self, batch: ModelInputs, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, latent: Tensor | None = None
    ) -> Tensor:
        size, heads, queries = self.group.size, self.sent[self.group.rank], len(self.queries[self.group.rank])
        by_head = self.gather(torch.cat([x.transpose(0, 1) for x in (q, k, v)]))
        mine = _transpose_blocks(self.group.all_to_all(by_head, self.sent, [heads] * size), size)
        kv_heads = (heads - queries) // 2
        q, k, v = mine.split([queries, kv_heads, kv_heads], 1)
        attended = super().forward(batch, q, k, v, sinks)
        received = list(map(len, self.queries))
        return self.group.all_to_all(_transpose_blocks(attended, size), [queries] * size, received).transpose(0, 1)


class _UlyssesDelta(DeltaCore):
    """DeltaNet's convolution and recurrence over all tokens for this rank's heads, between two all_to_alls."""

    def __init__(self, mixer: DeltaNet, group: Group, device: torch.device) -> None:
        spec, share = mixer.spec, mixer.share
        heads, key_heads = len(share.heads), len(share.kv_heads)
        self.group, self.values = group, [shard_range(heads, group.size, rank) for rank in range(group.size)]
        keys = [_kv_heads(values, heads // key_heads) for values in self.values]
        own = share.heads[self.values[group.rank].start : self.values[group.rank].stop]
        super().__init__(spec, mixer.core.layer, own, [share.kv_heads[head] for head in keys[group.rank]])
        width, sent = 2 * key_heads * spec.head_dim + heads * spec.value_dim, []
        for values, its_keys in zip(self.values, keys, strict=True):  # the two gates follow the channels
            gates = [width + gate * heads + head for gate in range(2) for head in values]
            sent.append(np.concatenate([channels_of(spec, values, its_keys, key_heads), gates]))
        self.gather = Gather(to_device(np.concatenate(sent), device), width + 2 * heads)
        self.sent = [len(part) for part in sent]

    def forward(
        self, batch: ModelInputs, qkv: Tensor, gates: Tensor, filters: Tensor, rates: Tensor, offsets: Tensor
    ) -> Tensor:
        size, width, heads = self.group.size, self.sent[self.group.rank], len(self.heads)
        by_channel = self.gather(torch.cat([qkv.T, gates.T]))
        mine = _transpose_blocks(self.group.all_to_all(by_channel, self.sent, [width] * size), size)
        qkv, gates = mine.split([width - 2 * heads, 2 * heads], 1)
        out = _transpose_blocks(super().forward(batch, qkv, gates, filters, rates, offsets), size)
        return self.group.all_to_all(out, [heads] * size, list(map(len, self.values))).transpose(0, 1)


def _kv_heads(queries: range, queries_per_kv: int) -> list[int]:
    """The key-value heads for these query heads. Unless each serves equally many, there is a copy for every query."""
    each = [query // queries_per_kv for query in queries]
    return sorted(set(each)) if len({each.count(key) for key in each}) == 1 else each


def _transpose_blocks(x: Tensor, blocks: int) -> Tensor:
    """Transposes [blocks * a, b, ...] to [blocks * b, a, ...]."""
    return x.unflatten(0, (blocks, -1)).transpose(1, 2).flatten(0, 1).contiguous()
