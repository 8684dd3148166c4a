"""The calls that recipes are made of. Every rank makes the same calls with the same examples."""

import functools
from collections.abc import Callable
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.config.sections import Sampling
from drivetrain.data.example import Example
from drivetrain.data.packing import Batch, pack
from drivetrain.data.plan import plan_step
from drivetrain.engine.allocator import keep_freed_memory
from drivetrain.engine.hardware import Compute, free_share
from drivetrain.engine.optimizer import Optimizer
from drivetrain.engine.schedule import Schedule
from drivetrain.engine.tuning import tune
from drivetrain.errors import InputError, RunError
from drivetrain.formats.checkpoint import State, load_checkpoint, save_checkpoint
from drivetrain.formats.export import export_model
from drivetrain.formats.source import Source
from drivetrain.generation.scheduler import Limits, Reply, Request, Scheduler
from drivetrain.generation.view import View
from drivetrain.losses import Loss
from drivetrain.model.attention import PackedAttention
from drivetrain.model.decoder import Decoder
from drivetrain.parallel.context import Span
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.pipeline import run_pipeline
from drivetrain.parallel.weights import Weights

Metrics = dict[str, Tensor | float]
"""Tensors stay on the device until someone reads them."""


class Engine:
    def __init__(
        self,
        source: Source,
        compute: Compute,
        schedule: Schedule | None = None,
        checkpoint: Path | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        """Without a schedule the engine is frozen. With a checkpoint, the source's weights are not read."""
        if compute.device.type == "cpu":
            keep_freed_memory()
        read = None if checkpoint else source.reader()  # this checks the files before any memory is taken
        self.source, self.compute, self.mesh = source, compute, mesh or Mesh(compute.device)
        self.weights = Weights(source.shape, self.mesh, compute.dtype, schedule is not None, compute.offload)
        self.optimizer = Optimizer(self.weights.masters, schedule) if schedule else None
        self._view: View | None = None
        for stage in self.weights.stages:
            tune(stage, compute)
        if checkpoint:
            self.load(checkpoint)
        elif read:
            self.weights.fill(read)
            self.weights_changed()

    @property
    def model(self) -> Decoder:
        assert self.mesh.world.handle is None, "only a lone process has the whole model"
        return self.weights.stages[0]

    def forward_backward(self, examples: list[Example], loss: Loss) -> Metrics:
        """Adds the gradient of the loss over all the examples, and returns its means. Without grad, only those."""
        counts = loss.counts(examples)
        means = torch.zeros(len(counts), dtype=torch.float64, device=self.mesh.device)

        def objective(members: list[int], batch: Batch, logprobs: Tensor) -> Tensor:
            # A rank without examples still runs backward, because others may wait on its collectives.
            sums = loss.sums(logprobs, batch) if members else dict.fromkeys(counts, logprobs.sum())
            shares = {name: sums[name] / count for name, count in counts.items()}
            if self.mesh.reports:
                means.add_(torch.stack([share.detach() for share in shares.values()]))
            return torch.stack([weight * shares[name] for name, weight in loss.weights.items()]).sum()

        self._run(examples, objective)
        named = dict(zip(counts, self.mesh.world.sum(means), strict=True))
        return {"loss": sum(weight * named[name] for name, weight in loss.weights.items()), **named}

    def step(self) -> Metrics:
        """Updates the weights with the gradients added since the last step."""
        return self._update(self.weights.gradients())

    @torch.no_grad()
    def evaluate(self, examples: list[Example], loss: Loss) -> Metrics:
        return self.forward_backward(examples, loss)

    @torch.no_grad()
    def logprobs(self, examples: list[Example]) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        counts = [example.target_count for example in examples]
        starts = [0, *accumulate(counts)]
        flat = torch.zeros(starts[-1], device=self.mesh.device)

        def record(members: list[int], batch: Batch, values: Tensor) -> None:
            if members and self.mesh.reports:
                places = [flat[starts[index] : starts[index + 1]] for index in members]
                torch._foreach_copy_(places, values.split([counts[index] for index in members]))

        self._run(examples, record)
        return list(self.mesh.world.sum(flat).split(counts))

    def generate(
        self, requests: list[Request], sampling: Sampling, watch: Callable[[Reply], None] | None = None
    ) -> list[list[Reply]]:
        """Each request's replies, from the current weights. `watch` sees this rank's, each time that one has grown."""
        done = []
        for reply in self._scheduler(requests, sampling).run(requests):
            if watch:
                watch(reply)
            if reply.done and self.mesh.tensor.rank == self.mesh.pipeline.rank == 0:
                done.append(reply)
        groups: list[list[Reply]] = [[] for _ in requests]
        for reply in sorted(chain(*self.mesh.world.collect(done)), key=lambda reply: reply.sample):
            groups[reply.request].append(reply)
        return groups

    def only_generate(self) -> View:
        """Frees the weights that decoding has its own form of. Afterwards only `generate` may be called."""
        self._view = View(self.weights, consume=True)
        return self._view

    def save(self, destination: Path) -> None:
        assert self.optimizer, "this engine is frozen"
        self._check_finite()
        state = self._state(self.weights.owned)
        save_checkpoint(destination, self.optimizer.steps, state, self.weights.sizes, self.mesh.world)

    def load(self, folder: Path) -> None:
        step = load_checkpoint(folder, self._state(dict), self.weights.sizes, self.mesh.world)
        if self.optimizer:
            self.optimizer.steps = step
        self.weights_changed()

    def export(self, destination: Path, dtype: str = "float32") -> None:
        self._check_finite()
        tensors = self.weights.gathered(self.weights.masters)
        if self.mesh.leads:
            export_model(destination, self.source, tensors, dtype)
        next(tensors, None)  # here the other ranks send theirs
        self.mesh.world.barrier()

    def weights_changed(self) -> None:
        self.weights.refresh()
        self._view = None

    def _update(self, gradients: dict[str, Tensor]) -> Metrics:
        assert self.optimizer, "this engine is frozen"
        norm = self.weights.norm(gradients)
        lr = self.optimizer.step(self.weights.masters, gradients, norm)
        self.weights_changed()
        return {"grad_norm": norm.to(self.mesh.device), "lr": lr}

    def _run(self, examples: list[Example], finish: Callable[[list[int], Batch, Tensor], Tensor | None]) -> None:
        """Runs this rank's microbatches. On the last stage, `finish` gets each one's members and log-probabilities."""
        mesh, grid, shape, dtype = self.mesh, self.mesh.grid, self.source.shape, self.compute.dtype
        self._view = None  # the activations need its memory
        sizes = [example.size for example in examples]
        costs = [shape.work(example.size, example.target_count) for example in examples]
        wanted = 2 * grid.pp if grid.pp > 1 else 1  # a pipeline idles while it fills and drains
        plan = plan_step(sizes, costs, grid.dp, self.compute.micro_tokens, wanted)[mesh.data_rank]

        @functools.cache
        def packed(microbatch: int) -> Batch:
            return pack([examples[index] for index in plan[microbatch]], mesh.device, grid.cp * grid.tp)

        def forward(microbatch: int, index: int, x: Tensor | None) -> Tensor | None:
            batch, stage = packed(microbatch), self.weights.stages[index]
            span, attend = Span(batch, mesh.context), PackedAttention(batch.layout, shape, mesh.device, dtype)
            out = stage(span.tokens if x is None else x, span.positions, attend, span.rows, span.labels.unsqueeze(1))
            return finish(plan[microbatch], batch, span.joined(out.squeeze(1))) if stage.last else out

        def buffer(microbatch: int) -> Tensor:
            tokens = len(packed(microbatch).tokens) // (grid.cp * grid.tp)
            return torch.empty(tokens, shape.width, dtype=dtype, device=mesh.device)

        run_pipeline(mesh.pipeline, grid.interleave, len(plan), forward, buffer)

    def _scheduler(self, requests: list[Request], sampling: Sampling) -> Scheduler:
        view = self._view = self._view or View(self.weights)
        budget = sampling.cache_gib * 2**30 if sampling.cache_gib else free_share(self.mesh) / 2
        room = min(self.mesh.world.collect(int(budget / view.bytes_per_token)))
        slots = sampling.batch_size or (256 if view.device.type == "cuda" else 64)
        limits = Limits(slots, room, min(room, self.compute.micro_tokens // self.mesh.grid.cp))
        scheduler = Scheduler(view, sampling, self.source.stop_tokens, limits)
        longest = max((len(request.prompt) + scheduler.limit(request) for request in requests), default=0)
        if sampling.cache_gib and longest > room:
            raise InputError(
                f"sampling.cache_gib ({sampling.cache_gib:g}) has room for {room:,} tokens, "
                f"but one prompt with its longest reply needs {longest:,}"
            )
        return scheduler

    def _state(self, select: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> State:
        groups = {"model": self.weights.masters, **(self.optimizer.moments if self.optimizer else {})}
        return {group: self.weights.pieces(select(tensors)) for group, tensors in groups.items()}

    def _check_finite(self) -> None:
        if not self.weights.norm(self.weights.masters).isfinite():
            raise RunError("the weights are no longer finite, so they were not saved; try a lower optim.lr")
