"""Tensor parallelism, as in Megatron: attention heads, the MLPs' intermediate size and the vocabulary are sharded.

Between attention and the MLPs, activations are sharded by token (sequence parallelism). So each rank has only a partial
gradient for a replicated weight, such as a norm's. A decoding step has too few tokens to shard, so it uses an
all_reduce in place of the reduce_scatter and the all_gather.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.model.decoder import Decoder
from drivetrain.model.dropout import Dropout
from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.layers import Embedding, Mlp, PositionEmbedding, VocabMatrix
from drivetrain.model.mixers.mixer import Mixer
from drivetrain.model.moe import Experts, MixtureOfExperts
from drivetrain.parallel.dims import head_share, shard_range
from drivetrain.parallel.group import Group


def apply_tp(model: Decoder, group: Group, decoding: bool) -> set[str]:
    """Shards the model over the group and hooks in the collectives. Returns the sharded parameters' names."""
    spec, before = model.spec, set(model.parameters())
    ids = shard_range(spec.vocab_size, group.size, group.rank)
    reduce = group.all_reduce if decoding else group.reduce_scatter
    if model.has_embedding:
        adapter = model.embed_tokens.adapter
        model.embed_tokens = _VocabParallelEmbedding(spec.hidden_size, ids, spec.padding_id)
        model.embed_tokens.adapter = adapter
        _hook_output(model.embed_tokens, reduce)
    if model.is_last_stage and spec.num_labels:
        model.score.register_forward_pre_hook(partial(_own_channels, group))
        _hook_output(model.score, lambda scores: group.all_reduce_forward(scores) if len(scores) else scores)
    elif model.is_last_stage:
        adapter, model.lm_head = model.lm_head.adapter, _VocabParallelHead(spec.hidden_size, ids, group)
        model.lm_head.adapter, model.lm_head.max_shard_size = adapter, -(-spec.vocab_size // group.size)
    if model.is_last_stage and not decoding:
        _hook_output(model.before_head, group.all_gather)
        model.selects_early = False  # the chosen rows would not be spread evenly over the ranks
    model.tie()

    for module in list(model.modules()):
        if isinstance(module, Mixer):
            module.keep_heads(share := head_share(module.spec, group.size, group.rank))
            if group.size > module.spec.num_kv_heads:  # a rank that has a head to itself takes part too
                module.exchange = partial(_whole_heads, group, share.sharers, module.spec.head_dim)
        elif isinstance(module, Mlp | Experts):
            inner = shard_range(len(module.down_proj.in_range), group.size, group.rank)
            module.gate_up_proj.keep_outputs(dict.fromkeys(module.gate_up_proj.out_ranges, inner))
            module.down_proj.keep_inputs(inner)
        elif isinstance(module, PositionEmbedding | Dropout) and not decoding:
            module.register_forward_pre_hook(partial(_own_tokens, group))
    for layer in model.blocks:
        mlp = layer.mlp
        around_mlp = (mlp.before_router, mlp.after_experts) if isinstance(mlp, MixtureOfExperts) else (mlp, mlp)
        for first, last in ((layer.mixer, layer.mixer.output), around_mlp):
            if not decoding:
                _hook_input(first, group.all_gather)
            _hook_output(last, reduce)
    return {name for name, parameter in model.named_parameters() if parameter not in before}


def joined_logits(logits: Tensor, vocab_size: int, group: Group) -> Tensor | None:
    """Gathers vocab-parallel logits on the group's first rank. The others get None."""
    if group.size == 1:
        return logits
    sizes = [0 if group.rank else len(shard_range(vocab_size, group.size, rank)) for rank in range(group.size)]
    joined = group.all_to_all(logits.T, [logits.shape[1], *[0] * (group.size - 1)], sizes)
    return None if group.rank else joined.T.contiguous()


def _whole_heads(group: Group, sharers: range, head_dim: int, parts: Tensor) -> Tensor:
    """Two whole heads side by side, from each of the sharers' parts of them. Their gradients are summed back."""
    own = parts.unflatten(1, (2, -1)).permute(2, 1, 0)  # [channels, 2, tokens]
    sizes = {rank: len(shard_range(head_dim, len(sharers), place)) for place, rank in enumerate(sharers)}
    sent = [len(own) if rank in sharers else 0 for rank in range(group.size)]
    whole = group.all_to_all(own.repeat(len(sharers), 1, 1), sent, [sizes.get(rank, 0) for rank in range(group.size)])
    return whole.permute(2, 1, 0).flatten(1)


def _own_tokens(group: Group, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A module's inputs, with the last, which has a value for every token, cut to this rank's."""
    return *inputs[:-1], None if inputs[-1] is None else inputs[-1].chunk(group.size)[group.rank]


def _own_channels(group: Group, head: ScoreHead, inputs: tuple[Tensor]) -> Tensor:
    """A score head's input with other ranks' channels as zeros, so that its scores and gradients are partial."""
    width = inputs[0].shape[1]
    own = shard_range(width, group.size, group.rank)
    return nn.functional.pad(inputs[0][:, own.start : own.stop], (own.start, width - own.stop))


def _hook_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_pre_hook(lambda module, inputs: (change(inputs[0]), *inputs[1:]))


def _hook_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda module, inputs, x: change(x))


def _local_ids(table: VocabMatrix, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's index in this rank's vocabulary shard, and a mask of the ids outside it, whose index is arbitrary."""
    rows = (ids - table.ids.start).clamp(0, len(table.ids) - 1)
    return rows, rows != ids - table.ids.start


class _VocabParallelEmbedding(Embedding):
    """An embedding sharded by vocabulary. Other ranks' ids give zeros, and a hook sums over the ranks."""

    def forward(self, tokens: Tensor) -> Tensor:
        rows, outside = _local_ids(self, tokens)
        return super().forward(rows).masked_fill(outside.unsqueeze(1), 0)


class _VocabParallelHead(LMHead):
    """An LM head sharded by vocabulary. Ranks exchange only logsumexps and the selected logits."""

    def __init__(self, hidden_size: int, ids: range, group: Group) -> None:
        super().__init__(hidden_size, ids)
        self.group = group

    def pick(self, logits: Tensor, ids: Tensor) -> Tensor:
        rows, outside = _local_ids(self, ids)
        return logits.gather(1, rows).masked_fill_(outside, 0)

    def put(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        # Other ranks' ids land on this shard's first id, with the value that it is to have anyway.
        rows, outside = _local_ids(self, ids)
        named, place = (ids == self.ids.start).max(1, keepdim=True)
        first = values.gather(1, place).where(named, logits[:, :1])
        super().put(logits, rows.masked_fill(outside, 0), first.where(outside, values))

    def all_gather(self, x: Tensor) -> Tensor:
        return self.group.all_gather(x.unsqueeze(0)) if len(x) else x.unsqueeze(0)

    def merge(self, normalizer: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        gathered = self.all_gather(torch.cat([normalizer, picked], 1))
        return gathered[..., :1].logsumexp(0), gathered[..., 1:].sum(0)
