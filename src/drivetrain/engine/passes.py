"""The forward and backward passes over a step's examples: planned, packed, and run through the pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.packing import PackedBatch, pack, to_device
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import Loss
from drivetrain.engine.model_setup import overlaps_experts
from drivetrain.engine.regrouping import Microbatch, with_context_groups
from drivetrain.engine.reverse_kl import reverse_kl
from drivetrain.engine.router_losses import RouterLosses
from drivetrain.engine.step_plan import own_microbatches
from drivetrain.model.attention import PackedAttention
from drivetrain.model.backbone import Backbone, ModelInputs, ModelOutputs, MtpInputs
from drivetrain.model.recurrence import PackedRecurrence
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.context import ContextShard
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.pipeline import run_pipeline
from drivetrain.parallel.weights import ParallelModel


@dataclass(frozen=True)
class FinalStates:
    """A microbatch at the end of the last stage, ready for the head."""

    example_indices: list[int]  # its examples' places in the step
    batch: PackedBatch
    stage: Backbone
    hidden: list[Tensor]  # for the targets, and then for each depth of multi-token prediction
    shards: list[ContextShard]  # which of the batch's targets each of those has
    owns_results: bool  # whether this rank counts the results, which its tensor and context groups all have

    def logprobs(self, temperature: float, grads: list[float] | None = None) -> Tensor:
        """[targets, columns]: the log-probabilities of the label, of any `teacher_ids`, and of the label at each depth.

        `grads` has the loss's gradient for each depth's, where that is known beforehand.
        """
        labels, columns = self.batch.labels.unsqueeze(1), []
        for depth, (shard, hidden) in enumerate(zip(self.shards, self.hidden, strict=True)):
            ids = labels
            if depth == 0 and "teacher_ids" in self.batch.columns:
                ids = torch.cat([labels, self.batch.columns["teacher_ids"]], 1)
            own = self.stage.lm_head(hidden, shard.local_values(ids), grads[depth] if grads else None, temperature)
            columns.append(shard.all_values(own))
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0]

    def scores(self) -> Tensor:
        """[targets, labels]: a classifier's scores."""
        return self.shards[0].all_values(self.stage.score(self.hidden[0]))

    def states(self) -> Tensor:
        """[targets, hidden_size]: what the head would get."""
        return self.shards[0].all_values(self.hidden[0].float())

    def for_loss(self, loss: Loss, grads: list[float] | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Each target's value from the head that a loss reads, and the further columns that it has asked for."""
        if loss.head == "score":
            return self.scores().squeeze(1), {}
        found = self.logprobs(loss.temperature, grads)
        logprobs, student, mtp = found.split([1, found.shape[1] - 1 - loss.mtp_depth, loss.mtp_depth], 1)
        further = {name: values for name, values in (("student", student), ("mtp", mtp)) if values.shape[1]}
        if loss.teacher and self.example_indices:
            shard = self.shards[0]
            theirs = shard.local_values(self.batch.columns["teacher_states"])
            own = reverse_kl(self.stage.lm_head, self.hidden[0], loss.teacher, theirs, loss.temperature)
            further["reverse_kl"] = shard.all_values(own)
        return logprobs.squeeze(1), further

    def topk(self, count: int, below: int) -> Tensor:
        """[targets, 2 * count]: the likeliest ids below a limit, and then their log-probabilities."""
        return self.shards[0].all_values(self.stage.lm_head.topk(self.hidden[0], count, below))


HeadFn = Callable[[FinalStates], Tensor]


def run_passes(
    model: ParallelModel,
    examples: Sequence[Example],
    compute: ComputeSettings,
    head_fn: HeadFn,
    mtp_depth: int = 0,
    router_losses: RouterLosses | None = None,
    dropout_seed: int | None = None,
) -> None:
    """Runs this rank's microbatches forward. With grad enabled, it also runs backward from what `head_fn` gives."""
    mesh, dims, spec = model.mesh, model.mesh.dims, model.spec
    planned = with_context_groups(model, compute, *own_microbatches(model, examples, compute.micro_tokens))
    # For each pass, the microbatches that go through a stage together: one, or two that overlap.
    passes = [each.halves(spec) if overlaps_experts(spec, compute, dims) else [each] for each in planned]
    if model.encoder:
        model.encoder.expect(
            placed for each in chain(*passes) for example in each.examples for placed in example.images
        )
    comm_stats.work += sum(model.forward_macs(each.examples) * dims.cp / each.cp_group.size for each in planned)

    @cache
    def packed(number: int) -> list[_Packed]:
        return [_Packed(model, each, dropout_seed) for each in passes[number]]

    def forward(number: int, index: int, hidden: Tensor | None) -> Tensor:
        stage, parts = model.stages[index], packed(number)
        depth = mtp_depth if stage.is_last_stage else 0
        shards = [[ContextShard(part.batch, part.cp_group, each) for each in range(1 + depth)] for part in parts]
        states = [hidden] * len(parts)
        if hidden is not None and len(parts) > 1:
            states = list(hidden.split([len(part.held) for part in parts]))
        inputs = [
            part.inputs(stage, own, x, router_losses is not None)
            for part, own, x in zip(parts, shards, states, strict=True)
        ]
        if len(parts) == 1:
            return finish(stage, parts[0], shards[0], stage(inputs[0]))
        outs = [finish(stage, *each) for each in zip(parts, shards, stage(*inputs), strict=True)]
        return outs[0].sum() + outs[1].sum() if stage.is_last_stage else torch.cat(outs)

    def finish(stage: Backbone, part: _Packed, shards: list[ContextShard], outputs: ModelOutputs) -> Tensor:
        """The states for the next stage, or what `head_fn` gives, with the routers' losses attached."""
        out, mtp_hidden, routing = outputs
        if stage.is_last_stage:
            owns_results = mesh.tp_group.rank == part.cp_group.rank == 0
            out = head_fn(FinalStates(part.indices, part.batch, stage, [out, *mtp_hidden], shards, owns_results))
        if router_losses:
            out = router_losses.add_to(out, routing, part.examples, part.batch.layout, part.cp_group)
        return out

    def recv_buffer(number: int) -> Tensor:
        tokens = sum(len(part.held) for part in packed(number))
        return torch.empty(tokens, spec.hidden_size, dtype=model.dtype, device=mesh.device)

    if torch.is_grad_enabled():
        model.grad_reducer.expect(len(passes))
    run_pipeline(mesh.pp_group, dims.interleave, len(passes), forward, recv_buffer)
    if not model.requires_grad:  # FSDP has kept the head gathered for `head_fn`
        model.sync_working_weights()


class _Packed:
    """A microbatch on the device, from which each of this rank's stages gets its inputs."""

    def __init__(self, model: ParallelModel, microbatch: Microbatch, dropout_seed: int | None) -> None:
        self.model, self.dropout_seed = model, dropout_seed
        self.indices, self.examples, self.cp_group = microbatch
        tp_group = model.mesh.tp_group
        parts, part = self.cp_group.size * tp_group.size, self.cp_group.rank * tp_group.size + tp_group.rank
        self.batch = pack(self.examples, model.mesh.device, parts)
        self.held = shard_range(len(self.batch.tokens), parts, part)
        """The tokens whose states this rank has between layers."""

    def inputs(
        self, stage: Backbone, shards: list[ContextShard], hidden: Tensor | None, output_routing: bool
    ) -> ModelInputs:
        """`shards` has this rank's tokens, and then those for each depth of multi-token prediction."""
        spec, device, encoder, layout = self.model.spec, self.model.mesh.device, self.model.encoder, self.batch.layout
        own, *later = shards
        seeds = None if self.dropout_seed is None else layout.dropout_seeds(self.dropout_seed)
        return ModelInputs(
            tokens=own.tokens,
            positions=own.positions,
            attend=PackedAttention(layout, spec, device, seeds),
            target_indices=own.target_indices,
            hidden=hidden,
            dropout_seeds=None if seeds is None else to_device(seeds[own.token_range], device),
            mtp=[MtpInputs(shard.tokens, shard.target_indices) for shard in later],
            output_routing=output_routing,
            images=encoder(layout.images, self.held) if encoder and stage.is_first_stage else None,
            layout=layout,
            recur=PackedRecurrence(layout, spec, device) if spec.deltanet else None,
            context_size=self.cp_group.size,
        )
