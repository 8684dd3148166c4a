"""The forward and backward passes over a step's examples: planned, packed, and run through the pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.packing import Batch, pack, to_device
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import Loss
from drivetrain.engine.reverse_kl import reverse_kl
from drivetrain.engine.router_losses import RouterLosses
from drivetrain.engine.step_plan import own_microbatches
from drivetrain.model.attention import PackedAttention
from drivetrain.model.backbone import Backbone, ModelInputs, MtpInputs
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
    batch: Batch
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
    examples: list[Example],
    compute: ComputeSettings,
    head_fn: HeadFn,
    mtp_depth: int = 0,
    router_losses: RouterLosses | None = None,
    dropout_seed: int | None = None,
) -> None:
    """Runs this rank's microbatches forward. With grad enabled, it also runs backward from what `head_fn` gives."""
    mesh, dims, spec = model.mesh, model.mesh.dims, model.spec
    plan, microbatches = own_microbatches(model, examples, compute.micro_tokens)
    if model.encoder:
        model.encoder.expect(placed for example in chain(*microbatches) for placed in example.images)
    comm_stats.work += model.forward_macs(list(chain(*microbatches)))

    @cache
    def packed(number: int) -> Batch:
        return pack(microbatches[number], mesh.device, dims.cp * dims.tp)

    def forward(number: int, index: int, hidden: Tensor | None) -> Tensor:
        stage: Backbone = model.stages[index]
        batch, depths = packed(number), 1 + (mtp_depth if stage.is_last_stage else 0)
        own, *later = shards = [ContextShard(batch, mesh.cp_group, depth) for depth in range(depths)]
        seeds = None if dropout_seed is None else batch.layout.dropout_seeds(dropout_seed)
        part = mesh.cp_group.rank * dims.tp + mesh.tp_group.rank  # whose embeddings this rank has
        held = shard_range(len(batch.tokens), dims.cp * dims.tp, part)
        inputs = ModelInputs(
            tokens=own.tokens,
            positions=own.positions,
            attend=PackedAttention(batch.layout, spec, mesh.device, seeds),
            target_indices=own.target_indices,
            hidden=hidden,
            dropout_seeds=None if seeds is None else to_device(seeds[own.token_range], mesh.device),
            mtp=[MtpInputs(shard.tokens, shard.target_indices) for shard in later],
            output_routing=router_losses is not None,
            images=model.encoder(batch.layout.images, held) if model.encoder and stage.is_first_stage else None,
            layout=batch.layout,
            recur=PackedRecurrence(batch.layout, spec, mesh.device) if spec.deltanet else None,
        )
        out, mtp_hidden, routing = stage(inputs)
        if stage.is_last_stage:
            out = head_fn(FinalStates(plan[number], batch, stage, [out, *mtp_hidden], shards, mesh.owns_results))
        return router_losses.add_to(out, routing, microbatches[number], batch.layout) if router_losses else out

    def recv_buffer(number: int) -> Tensor:
        tokens = len(packed(number).tokens) // (dims.cp * dims.tp)
        return torch.empty(tokens, spec.hidden_size, dtype=model.dtype, device=mesh.device)

    if torch.is_grad_enabled():
        model.grad_reducer.expect(len(plan))
    run_pipeline(mesh.pp_group, dims.interleave, len(plan), forward, recv_buffer)
    if not model.requires_grad:  # FSDP has kept the head gathered for `head_fn`
        model.sync_working_weights()
