"""Two-batch overlap: two microbatches go through each layer together, and one computes while the other's tokens travel.

One thread runs both in a fixed order, so every rank issues the same collectives in the same order. They make one
autograd graph, whose backward pass takes that order in reverse, and so overlaps too. A layer is called once for the
two, so it stays one unit of FSDP and of recomputation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drivetrain.kernels.permute import Permutation
from drivetrain.model.backbone import ModelInputs, ModelOutputs
from drivetrain.model.block import BlockOutput, MtpBlock, TransformerBlock
from drivetrain.model.decoder import Decoder, add_deepstack
from drivetrain.model.mixers.mixer import Rope
from drivetrain.model.moe import MixtureOfExperts
from drivetrain.model.router import Routing
from drivetrain.parallel.experts import Dispatch, ParallelExperts
from drivetrain.parallel.group import AsyncAllToAll


def set_overlap(stage: Decoder, enabled: bool) -> None:
    """Makes a stage take two batches and give a list of their outputs, or undoes that."""
    forwards: dict[type, Callable[..., Any]]
    forwards = {Decoder: _stage, MtpBlock: _mtp, TransformerBlock: _layer, ParallelExperts: _experts}
    for module in stage.modules():
        for kind in (kind for kind in forwards if isinstance(module, kind)):  # FSDP has made subclasses of them
            vars(module).pop("forward", None)
            if enabled:
                module.forward = partial(forwards[kind], module)


class _LayerInputs(NamedTuple):
    """What a layer gets of one microbatch, besides its states."""

    tokens: int  # how many states this rank has
    rope: Rope
    batch: ModelInputs
    kept: Tensor | None = None


def _stage(stage: Decoder, *batches: ModelInputs) -> list[ModelOutputs]:
    """`Decoder.forward` for two batches.

    A layer gets their states as one tensor, which is all that recomputation keeps and offloads.
    """
    states = [stage.embed(batch) for batch in batches]
    given = [
        _LayerInputs(len(x), stage.rope(batch.positions, x.dtype), batch._replace(hidden=None))
        for x, batch in zip(states, batches, strict=True)
    ]
    routing: list[dict[int, Routing | None]] = [{} for _ in batches]
    for name, layer in stage.layers.items():
        index = int(name)
        inputs = [each._replace(kept=stage.kept_by(index, each.batch)) for each in given]
        for half, (x, routed) in enumerate(layer(torch.cat(states), inputs)):
            states[half], routing[half][index] = add_deepstack(x, batches[half].images, index), routed
    by_depth = [[stage.norm(x) if stage.is_last_stage else x] for x in states]
    for depth in range(len(batches[0].mtp) if stage.is_last_stage else 0):
        embedded = [stage.embed_tokens(batch.mtp[depth].tokens) for batch in batches]
        for half, (x, routed) in enumerate(stage.ahead[depth](embedded, [each[-1] for each in by_depth], given)):
            by_depth[half].append(x)
            routing[half][stage.spec.num_layers + depth] = routed
    return [stage.outputs(*each) for each in zip(by_depth, routing, batches, strict=True)]


def _mtp(
    block: MtpBlock, embedded: list[Tensor], hidden: list[Tensor], inputs: list[_LayerInputs]
) -> list[BlockOutput]:
    """`MtpBlock.forward` for two batches."""
    joined = torch.cat([block.join(*each) for each in zip(embedded, hidden, strict=True)])
    return [(block.norm(x), routing) for x, routing in block.layer(joined, inputs)]


def _layer(block: TransformerBlock, x: Tensor, inputs: list[_LayerInputs]) -> list[BlockOutput]:
    """`TransformerBlock.forward` for two batches. Each comment says what travels during its line."""
    halves = list(zip(x.split([each.tokens for each in inputs]), inputs, strict=True))
    if not isinstance(block.mlp, MixtureOfExperts):
        return [TransformerBlock.forward(block, x, each.rope, each.batch, each.kept) for x, each in halves]
    first, second = (_MoeLayerPass(block, *half) for half in halves)
    first.project()
    first.mix_and_route()
    second.project()  # the first's counts
    dispatches = [first.dispatch()]
    second.mix_and_route()  # the first's tokens
    dispatches.append(second.dispatch())
    results = block.mlp.experts(dispatches)  # the second's tokens, and then the first's results
    first.run_shared_expert()  # the second's results
    second.run_shared_expert()
    return [first.combine(results[0]), second.combine(results[1])]


def _experts(experts: ParallelExperts, dispatches: list[Dispatch]) -> list[AsyncAllToAll]:
    """The experts on each batch in turn. It is one call, so that FSDP gathers their weights once."""
    return [experts.compute(dispatch) for dispatch in dispatches]


class _MoeLayerPass:
    """One microbatch's forward pass through an MoE layer, cut where an all_to_all starts or ends."""

    def __init__(self, block: TransformerBlock, x: Tensor, inputs: _LayerInputs) -> None:
        assert isinstance(block.mlp, MixtureOfExperts) and isinstance(block.mlp.experts, ParallelExperts)
        self.block, self.moe, self.experts = block, block.mlp, block.mlp.experts
        self.x, self.inputs = x, inputs

    def project(self) -> None:
        self.projected = self.block.before_mixing(self.x, self.inputs.batch.dropout_seeds)

    def mix_and_route(self) -> None:
        _, rope, batch, kept = self.inputs
        x, mixed, self.seeds = self.block.mix(self.x, self.projected, rope, batch, kept)
        del self.projected
        self.x, normed = self.block.before_mlp(x, mixed, self.seeds)
        self.normed, self.routing = self.moe.route(normed)
        self.order = Permutation(self.routing.chosen, self.moe.spec.num_experts)
        self.counts = self.experts.count(self.order.ends)

    def dispatch(self) -> Dispatch:
        seeds = None if self.seeds is None else self.seeds[self.order.tokens]
        return self.experts.dispatch(self.order.permute(self.normed), self.counts, seeds)

    def run_shared_expert(self) -> None:
        self.shared = self.moe.shared(self.normed, self.seeds)

    def combine(self, results: AsyncAllToAll) -> BlockOutput:
        update = self.moe.add_shared(self.order.unpermute(results.wait(), self.routing.weights), self.shared)
        x = self.block.after_mlp(self.x, update, self.seeds)
        return x, self.routing if self.inputs.batch.output_routing else None
