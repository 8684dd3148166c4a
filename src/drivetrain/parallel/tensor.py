"""The tensor axis: each rank holds some heads, some of each MLP's width and some of the vocabulary.

Between attention and the MLPs, the ranks hold a share of the tokens instead (sequence parallelism). So the gradient
of a weight that all of them hold, such as a norm's, is a part of a sum. A decoding step has too few tokens to share
out, so there every rank has them all.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drivetrain.model.decoder import Attention, Decoder
from drivetrain.model.head import LMHead
from drivetrain.model.layers import Embedding, Linear, Mlp, VocabMatrix
from drivetrain.model.moe import Experts
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group


def apply_tp(model: Decoder, group: Group, decoding: bool) -> set[str]:
    """Returns the names of the parameters that were split."""
    spec, before = model.spec, set(model.parameters())
    ids = shard_range(spec.vocab_size, group.size, group.rank)
    add_up = group.all_reduce if decoding else group.reduce_scatter
    if model.has_embedding:
        adapter, model.embed_tokens = (
            model.embed_tokens.adapter,
            _SplitEmbedding(spec.hidden_size, ids, spec.padding_id),
        )
        model.embed_tokens.adapter = adapter
        _after(model.embed_tokens, add_up)
    if model.is_last_stage:
        adapter, model.lm_head = model.lm_head.adapter, _SplitHead(spec.hidden_size, ids, group)
        model.lm_head.adapter, model.lm_head.widest = adapter, -(-spec.vocab_size // group.size)
    if model.is_last_stage and not decoding:
        _after(model.before_head, group.all_gather)
        model.selects_early = False  # the chosen rows would not be spread evenly over the ranks
    model.tie()

    for module in model.modules():
        if isinstance(module, Attention):
            _split_pair(module.qkv_proj, module.o_proj, spec.num_kv_heads, group)
        elif isinstance(module, Mlp | Experts):
            _split_pair(module.gate_up_proj, module.down_proj, len(module.down_proj.in_range), group)
    for layer in model.blocks:
        for first, last in (("self_attn", "self_attn.o_proj"), ("mlp", "mlp")):
            if not decoding:
                _before(layer.get_submodule(first), group.all_gather)
            _after(layer.get_submodule(last), add_up)
    return {name for name, parameter in model.named_parameters() if parameter not in before}


def joined_logits(logits: Tensor, vocab_size: int, group: Group) -> Tensor | None:
    """The whole vocabulary's, on the group's first rank only."""
    if group.size == 1:
        return logits
    sizes = [0 if group.rank else len(shard_range(vocab_size, group.size, rank)) for rank in range(group.size)]
    joined = group.all_to_all(logits.T, [logits.shape[1], *[0] * (group.size - 1)], sizes)
    return None if group.rank else joined.T.contiguous()


def _split_pair(first: Linear, second: Linear, units: int, group: Group) -> None:
    """Keeps the same units, such as heads, of one matrix's outputs and of the next one's inputs."""
    mine = shard_range(units, group.size, group.rank)

    def cut(side: range) -> range:
        return side[mine.start * len(side) // units : mine.stop * len(side) // units]

    first.keep_outputs({part: cut(rows) for part, rows in first.out_ranges.items()})
    second.keep_inputs(cut(second.in_range))


def _before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_pre_hook(lambda module, inputs: (change(inputs[0]), *inputs[1:]))


def _after(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda module, inputs, x: change(x))


def _local(table: VocabMatrix, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's row, which is arbitrary for another rank's id, and whether it is another's."""
    rows = (ids - table.ids.start).clamp(0, len(table.ids) - 1)
    return rows, rows != ids - table.ids.start


class _SplitEmbedding(Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        rows, foreign = _local(self, tokens)
        return super().forward(rows).masked_fill(foreign.unsqueeze(1), 0)


class _SplitHead(LMHead):
    def __init__(self, width: int, ids: range, group: Group) -> None:
        super().__init__(width, ids)
        self.group = group

    def pick(self, logits: Tensor, ids: Tensor) -> Tensor:
        rows, foreign = _local(self, ids)
        return logits.gather(1, rows).masked_fill_(foreign, 0)

    def put(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        # Foreign ids land on our first row, with the value that it is to have anyway.
        rows, foreign = _local(self, ids)
        named, place = (ids == self.ids.start).max(1, keepdim=True)
        first = values.gather(1, place).where(named, logits[:, :1])
        super().put(logits, rows.masked_fill(foreign, 0), first.where(foreign, values))

    def everyone(self, x: Tensor) -> Tensor:
        return self.group.all_gather(x.unsqueeze(0)) if len(x) else x.unsqueeze(0)

    def merge(self, normalizer: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        everyone = self.everyone(torch.cat([normalizer, picked], 1))
        return everyone[..., :1].logsumexp(0), everyone[..., 1:].sum(0)
