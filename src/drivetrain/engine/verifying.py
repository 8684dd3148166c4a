"""An engine that checks each of its results against the same model in one process."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.sections import SamplingConfig
from drivetrain.data.example import Example
from drivetrain.data.step_batch import StepBatch
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import Loss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.engine.step_result import Metrics, StepResult
from drivetrain.errors import RunError
from drivetrain.generation.request import OnToken, Reply, Request, Turns
from drivetrain.model.names import VISION
from drivetrain.parallel.mesh import Mesh

TOLERANCE = 2e-4  # rounding stays well below this in deep models, and a lost or doubled term far above it
_FLOOR = 1e-2  # a gradient counts as at least this share of the whole, since some are zero but for rounding
_ATTEMPTS = 4

Result = TypeVar("Result")
Errors = dict[str, float]
ScoreFn = Callable[[Engine, list[Example]], list[Tensor]]
"""One of the engine's methods that give values for each example's targets."""


class VerifyingEngine(Engine):
    """An engine whose rank 0 repeats each call on a single-process engine, and compares the results.

    That one gets this one's weights after each step, so errors cannot grow.
    """

    def __init__(
        self,
        source: ModelSource,
        compute: ComputeSettings,
        schedule: LrSchedule | None,
        mesh: Mesh,
        lora: LoraConfig | None,
    ) -> None:
        super().__init__(source, compute, schedule, mesh=mesh, lora=lora)
        plain = replace(compute, compile=False, offload=False)
        self.single_process = Engine(source, plain, schedule, lora=lora) if mesh.is_rank0 else None
        self.errors: Errors = {}
        """The relative errors of the last call, by what was compared."""
        self._gradients: dict[str, Tensor] = {}

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        score = partial(Engine.logprobs, temperature=temperature)
        return self._checked_scores(score, "the log-probabilities", examples)

    def topk_logprobs(self, examples: list[Example], count: int, below: int) -> list[tuple[Tensor, Tensor]]:
        def attempt() -> tuple[list[tuple[Tensor, Tensor]], Errors]:
            found = Engine.topk_logprobs(self, examples, count, below)
            if not self.single_process:
                return found, {}
            expected = self.single_process.topk_logprobs(examples, count, below)
            ours, theirs = (torch.cat([logprobs for _, logprobs in top]) for top in (found, expected))
            return found, {"the teacher's log-probabilities": _error(ours, theirs, floor=1)}

        return self._checked(attempt)

    def own_logprobs(self, batch: StepBatch) -> dict[int, Tensor]:
        """Those of all the examples, since the single process trains on them all."""
        return dict(enumerate(self.logprobs(list(batch))))

    def own_final_states(self, batch: StepBatch) -> dict[int, Tensor]:
        return dict(enumerate(self.final_states(list(batch))))

    def own_topk_logprobs(self, batch: StepBatch, count: int, below: int) -> dict[int, tuple[Tensor, Tensor]]:
        return dict(enumerate(self.topk_logprobs(list(batch), count, below)))

    def scores(self, examples: list[Example]) -> list[Tensor]:
        return self._checked_scores(Engine.scores, "the reward model's scores", examples)

    def final_states(self, examples: list[Example]) -> list[Tensor]:
        return self._checked_scores(Engine.final_states, "the teacher's final states", examples)

    def generate(
        self, requests: list[Request], sampling: SamplingConfig, watch: OnToken = None, turns: Turns | None = None
    ) -> list[list[Reply]]:
        """Samples replies and checks their logprobs. The single process only scores them, as a draw can tip."""
        if not self.optimizer:  # a sampler's weights come from the policy
            self._copy_weights()
        if not sampling.temperature:  # there are no log-probabilities to compare
            return super().generate(requests, sampling, watch, turns)

        def attempt() -> tuple[list[list[Reply]], Errors]:
            groups = Engine.generate(self, requests, sampling, watch, turns)
            replies = [reply for group in groups for reply in group]
            examples = [Example((reply.sequence(requests[reply.request]),)) for reply in replies]
            values = [torch.tensor(reply.logprobs) for reply in replies]
            score = partial(Engine.logprobs, temperature=sampling.temperature)
            return groups, self._compare(score, "the sampler's log-probabilities", examples, values)

        return self._checked(attempt, repeatable=not turns)

    def forward_backward(self, examples: Sequence[Example], loss: Loss) -> Metrics:
        """Runs both passes, and checks the loss, each gradient and the gradient's norm."""

        def attempt() -> tuple[Metrics, Errors]:
            self._routed = []  # an earlier attempt's
            metrics = Engine.forward_backward(self, examples, loss)
            self._gradients = self.model.reduce_gradients()
            norm, found = self.model.norm(self._gradients), self.model.gather_to_rank0(self._gradients)
            if not self.single_process:
                next(found, None)
                return metrics, {}
            assert self.optimizer and self.single_process.optimizer
            self.single_process.optimizer.steps = self.optimizer.steps  # dropout follows from it
            self.single_process.expert_load, self.single_process._routed = self.expert_load, []
            # It takes other microbatches, so that a loss which depends on them fails under any layout.
            budget = min(self.compute.micro_tokens, math.ceil(0.4 * sum(example.size for example in examples)))
            self.single_process.compute = replace(self.single_process.compute, micro_tokens=budget)
            alone = self.single_process.forward_backward(list(examples), loss)
            errors = {"the loss": _error(metrics["loss"], alone["loss"], loss.verify_floor)}
            gradients = self.single_process.model.reduce_gradients()
            total, expected = self.single_process.model.norm(gradients), self.single_process.model.shards(gradients)
            # In the order of the backward pass, since a fault spoils every gradient after its own.
            each = [(name, _error(grad, expected[name].view, _FLOOR * total.item())) for name, grad in found]
            errors |= {f"the gradient of {name}": error for name, error in reversed(each)}
            return metrics, errors | {"the gradient's norm": _error(norm, total)}

        if self.mesh.dims.cp > 1 and self.compute.context_groups != "whole" and not self.updates:
            # These examples may be too short to be exchanged, and a run's later ones not.
            given, self.compute = self.compute, replace(self.compute, context_groups="whole")
            self._checked(attempt)
            self.compute = given
        return self._checked(attempt)

    @contextmanager
    def as_base(self) -> Iterator[None]:
        with super().as_base(), self.single_process.as_base() if self.single_process else nullcontext():
            yield

    def step(self, losses: Metrics | None = None, max_loss: float = math.inf) -> StepResult:
        result = self._update(self._gradients, losses, max_loss)
        self._gradients = {}
        self._copy_weights()
        return result

    def _checked_scores(self, score: ScoreFn, what: str, examples: list[Example]) -> list[Tensor]:
        def attempt() -> tuple[list[Tensor], Errors]:
            values = score(self, examples)
            return values, self._compare(score, what, examples, values)

        return self._checked(attempt)

    def _compare(self, score: ScoreFn, what: str, examples: list[Example], values: list[Tensor]) -> Errors:
        """The error of these values against the single process's scores, on rank 0."""
        if not (self.single_process and examples):
            return {}
        return {what: _error(torch.cat(values), torch.cat(score(self.single_process, examples)), floor=1)}

    def _checked(self, attempt: Callable[[], tuple[Result, Errors]], repeatable: bool = True) -> Result:
        """Returns an attempt's result, or raises if any of its errors is beyond the tolerance.

        Rounding can tip a router's near tie either way. Unlike a bug, that goes away if the weights move a little, so
        an MoE model gets a few attempts, unless one calls tools.
        """
        spec = self.source.spec
        has_experts = spec.moe or (spec.transformers and spec.transformers.has_experts)
        for left in reversed(range(_ATTEMPTS if has_experts and repeatable else 1)):
            result, errors = attempt()
            self.errors = self.mesh.world.broadcast_object(errors)
            wrong = [what for what, error in self.errors.items() if not error <= TOLERANCE]
            if not wrong:
                return result
            if left:
                with torch.no_grad():
                    shards = self.model.shards(self.model.masters)
                    views = (shard.view for name, shard in shards.items() if not name.startswith(VISION))
                    torch._foreach_mul_([view for view in views if view.is_floating_point()], 1.001)
                self.weights_changed()
                self._copy_weights()
        gradients = [what for what in wrong if what.startswith("the gradient of")]
        named = dict.fromkeys([wrong[0], *gradients[:1]])
        raise RunError(
            f"this layout differs from one process: {', and '.join(f'{w} by {self.errors[w]:.1e}' for w in named)}, "
            f"where rounding explains {TOLERANCE:.0e}. Of {len(self.errors):,} values compared, {len(wrong):,} differ"
        )

    def _copy_weights(self) -> None:
        """Gathers the master weights into the single-process engine."""
        places = self.single_process.model.shards(self.single_process.model.masters) if self.single_process else {}
        for name, tensor in self.model.gather_to_rank0(self.model.masters):
            places[name].view.copy_(tensor)
        if self.single_process:
            self.single_process.weights_changed()


def _error(found: Tensor | float, expected: Tensor | float, floor: float = 1e-12) -> float:
    """The relative L2 error. The expected norm counts as at least `floor`."""
    found, expected = (torch.as_tensor(value).cpu().double() for value in (found, expected))
    return (found - expected).norm().item() / max(expected.norm().item(), floor)
