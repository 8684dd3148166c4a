"""The calls that recipes are made of. Every rank makes the same calls with the same examples."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.config.sections import Sampling
from drivetrain.data.example import Example
from drivetrain.data.packing import Batch, pack
from drivetrain.data.plan import plan_step
from drivetrain.engine.allocator import keep_freed_memory
from drivetrain.engine.hardware import Compute, free_memory
from drivetrain.engine.optimizer import Optimizer, total_norm
from drivetrain.engine.schedule import Schedule
from drivetrain.engine.tuning import tune
from drivetrain.errors import RunError
from drivetrain.formats.checkpoint import State, load_checkpoint, save_checkpoint
from drivetrain.formats.export import export_model
from drivetrain.formats.source import Source
from drivetrain.generation.scheduler import Limits, Reply, Request, Scheduler
from drivetrain.generation.view import decoding_view
from drivetrain.losses import Loss
from drivetrain.model.attention import PackedAttention
from drivetrain.model.decoder import Decoder
from drivetrain.model.parts import canonical
from drivetrain.parallel.data import Replicated
from drivetrain.parallel.mesh import Mesh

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
        with torch.device("meta"):
            self.model = Decoder(source.shape)
        self.weights = Replicated(self.model, self.mesh, compute.dtype, trained=schedule is not None)
        self.optimizer = Optimizer(self.weights.masters, schedule) if schedule else None
        self._decoder: Decoder | None = None
        tune(self.model, compute)
        if checkpoint:
            self.load(checkpoint)
        elif read:
            for name, view in canonical(self.model, self.weights.masters).items():
                view.copy_(read(name, tuple(view.shape)))
            self._weights_changed()

    def forward_backward(self, examples: list[Example], loss: Loss) -> Metrics:
        """Adds the gradient of the loss over all the examples, and returns its means. Without grad, only those."""
        counts = loss.counts(examples)
        means = torch.zeros(len(counts), dtype=torch.float64, device=self.mesh.device)
        for members, batch in self._microbatches(examples):
            logprobs = self._logprobs(batch)
            # A rank without examples still runs backward, because others may wait on its collectives.
            sums = loss.sums(logprobs, batch) if members else dict.fromkeys(counts, logprobs.sum())
            shares = {name: sums[name] / count for name, count in counts.items()}
            if torch.is_grad_enabled():
                torch.stack([weight * shares[name] for name, weight in loss.weights.items()]).sum().backward()
            means += torch.stack([share.detach() for share in shares.values()])
        named = dict(zip(counts, self.mesh.sum(means), strict=True))
        return {"loss": sum(weight * named[name] for name, weight in loss.weights.items()), **named}

    def step(self) -> Metrics:
        """Updates the weights with the gradients added since the last step."""
        assert self.optimizer, "this engine is frozen"
        metrics = self.optimizer.step(self.weights.gradients())
        self._weights_changed()
        return metrics

    @torch.no_grad()
    def evaluate(self, examples: list[Example], loss: Loss) -> Metrics:
        return self.forward_backward(examples, loss)

    @torch.no_grad()
    def logprobs(self, examples: list[Example]) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        counts = [example.target_count for example in examples]
        starts = [0, *accumulate(counts)]
        flat = torch.zeros(starts[-1], device=self.mesh.device)
        for members, batch in self._microbatches(examples):
            values = self._logprobs(batch)
            if members:
                places = [flat[starts[index] : starts[index + 1]] for index in members]
                torch._foreach_copy_(places, values.split([counts[index] for index in members]))
        return list(self.mesh.sum(flat).split(counts))

    def generate(self, requests: list[Request], sampling: Sampling) -> Iterator[Reply]:
        """Yields a reply each time that it has grown by a token. It decodes with the current working weights."""
        device = self.mesh.device
        slots = sampling.batch_size or (256 if device.type == "cuda" else 64)
        limits = Limits(slots, free_memory(device) // 2, self.compute.micro_tokens)
        self._decoder = self._decoder or decoding_view(self.model)
        return Scheduler(self._decoder, sampling, self.source.stop_tokens, limits).run(requests)

    def only_generate(self) -> None:
        """Frees the weights that decoding has its own form of. Afterwards only `generate` may be called."""
        self._decoder = decoding_view(self.model, consume=True)

    def save(self, destination: Path) -> None:
        assert self.optimizer, "this engine is frozen"
        self._check_finite()
        save_checkpoint(destination, self.optimizer.steps, self._state())

    def load(self, folder: Path) -> None:
        step = load_checkpoint(folder, self._state())
        if self.optimizer:
            self.optimizer.steps = step
        self._weights_changed()

    def export(self, destination: Path, dtype: str = "float32") -> None:
        self._check_finite()
        export_model(destination, self.source, canonical(self.model, self.weights.masters), dtype)

    def _weights_changed(self) -> None:
        self.weights.refresh()
        self._decoder = None

    def _microbatches(self, examples: list[Example]) -> Iterator[tuple[list[int], Batch]]:
        plan = plan_step([example.size for example in examples], self.mesh.size, self.compute.micro_tokens)
        for members in plan[self.mesh.rank]:
            yield members, pack([examples[index] for index in members], self.mesh.device)

    def _logprobs(self, batch: Batch) -> Tensor:
        attend = PackedAttention(batch.layout, self.source.shape, self.mesh.device, self.compute.dtype)
        hidden = self.model(batch.tokens, batch.positions, attend, batch.rows)
        return self.model.lm_head(hidden, batch.labels.unsqueeze(1)).squeeze(1)

    def _state(self) -> State:
        groups = {"model": self.weights.masters, **(self.optimizer.moments if self.optimizer else {})}
        return {group: canonical(self.model, tensors) for group, tensors in groups.items()}

    def _check_finite(self) -> None:
        if not total_norm(list(self.weights.masters.values())).isfinite():
            raise RunError("the weights are no longer finite, so they were not saved; try a lower optim.lr")
