"""One training run. Resuming, saving, evaluating and exporting are written here once, for every recipe."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from drivetrain.activity import current, phase
from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.export import export_model
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig, ReferenceConfig
from drivetrain.config.objective import DistillConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.engine.engine import BaseModelReference, Engine, Metrics
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.schedule import LrSchedule
from drivetrain.errors import InputError, RetryableError, RunError, SaveAndAbort
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.distill.teacher import StoredTeacher, top_size, with_teacher
from drivetrain.storage import discard
from drivetrain.training.automatic import choose_compute, recorded
from drivetrain.training.batch_source import BatchSource, total_steps
from drivetrain.training.checkpoints import Checkpoints
from drivetrain.training.disk_space import check_disk_space
from drivetrain.training.fingerprints import Fingerprints
from drivetrain.training.folder import RunFolder
from drivetrain.training.guard import Guard
from drivetrain.training.monitoring.clock import Clock
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import MetricsLog, StepLog, badness, not_finite, read_values
from drivetrain.training.monitoring.progress import display, summary
from drivetrain.training.monitoring.sinks import check_sinks, sinks
from drivetrain.training.monitoring.summary import log_start, log_summary
from drivetrain.training.rounds import ROUND_FILE, Round

_CHOICES = 10  # evaluations for `keep_best`, where no period is given

Config = TypeVar("Config", bound=RecipeConfig)
Evaluate = Callable[[Any], Metrics]
"""It takes the feed's `valid` or `test`."""


def sizes(examples: list[Example]) -> Metrics:
    return {"tokens": sum(e.size for e in examples), "targets": sum(e.target_count for e in examples)}


def _finite(values: Metrics, where: str = "") -> Metrics:
    """For numbers that no replay covers."""
    if fault := not_finite(values):
        raise RetryableError(fault + where)
    return values


class Run:
    def __init__(
        self,
        config: RecipeConfig,
        folder: RunFolder,
        source: ModelSource,
        data: BatchSource,
        mesh: Mesh,
        fingerprints: Fingerprints | None = None,
    ) -> None:
        self.config, self.folder, self.source, self.data, self.mesh = config, folder, source, data, mesh
        self.lora = config.lora if config.lora.rank else None
        check_sinks(config.run)
        self._fingerprints = fingerprints or Fingerprints(folder, source, data, mesh.world)
        if folder.saved_steps():
            source.train_tokens(folder.record.get("lora_tokens", []))
        else:
            source.open()
        self.total = total_steps(config, data)
        self.schedule = LrSchedule(config.optim, self.total, data.done)
        self.step = max(folder.saved_steps(), default=data.done)
        self.compute = choose_compute(config, source.spec, data, self.total, mesh, folder.record)
        self.writes = mesh.is_rank0
        self.samples, self.metrics = StepLog(folder.samples if mesh.is_rank0 else None), MetricsLog(None, 0)
        self.unfinished: Round | None = None
        """The round that the next step goes on with."""
        self.rates: Callable[[list[Example], float], Metrics] = lambda examples, seconds: {}
        """What a step's line says about its speed."""
        self._policy: Engine | None = None
        self._pending: Metrics = {}
        self._clock: Clock | None = None
        self._inner: Run | None = None
        self.incidents = Incidents(folder.outer if mesh.is_rank0 else None)
        self._checkpoints = Checkpoints(folder, mesh, self.incidents)
        self.step = self._completed = current.step = self._checkpoints.last_intact(self.step)
        self._score: Evaluate | None = None
        log_start(config, source, data, self.compute, mesh.dims, self.step, self.total)

    def start_with(self, config: Config, data: BatchSource, train: Callable[[Config, "Run"], None]) -> None:
        """Takes another run to its end, inside this one's folder. This one then starts from that one's model."""
        if not self.step:  # this also clears away what a start with another config left
            self._begin()
        folder = self.folder.inner(config)
        if not self.mesh.world.broadcast_object(folder.finished):
            if self.step:
                raise InputError(f"{folder.model} is missing, and the run cannot be resumed without it")
            log.info(f"The cold start, in {folder.path}:")
            try:
                self._inner = Run(folder.config, folder, self.source, data, self.mesh)
                train(folder.config, self._inner)  # type: ignore[arg-type]
                self._inner = None
            finally:
                folder.unlock()
        if self.writes:
            discard(folder.path / "checkpoints")
        self.folder.check_shared(folder.model)
        result = ModelConfig(source=str(folder.model), template_args=config.model.template_args)
        end, self.source = self.source.end_token, ModelSource(result, self.source.seed, self.folder.started)
        if end is not None:
            self.source.end_with(end)

    def keep_start(self) -> None:
        """In place of `start_with`, keeps the model as it is before the first step."""
        if not self.step:
            self._begin()
            if self.writes:
                export_model(self.folder.cold, self.source, self.source.tensors(), "float32")

    def policy(self) -> Engine:
        """The model to train, as the last checkpoint left it."""
        if self._policy is None:
            checkpoint = self.folder.checkpoint(self.step) if self.step > self.data.done else None
            if self.lora:  # its checkpoints hold only the adapters
                self._fingerprints.add("base", self.source)
            self._policy = self._engine(self.source, self.compute, trained=True, checkpoint=checkpoint)
            if checkpoint and self.step % self.config.steps_per_batch:
                self.unfinished = Round.read(checkpoint / ROUND_FILE)
        return self._policy

    def reference(self, settings: ReferenceConfig, sampled: bool = False) -> Engine | BaseModelReference:
        """`sampled` says that it scores the policy's own replies, in which even a padding row's id can occur."""
        if self.lora and not settings.source:
            return BaseModelReference(self.policy())
        self._fingerprints.add("reference", source := compatible_source(self.source, settings.source, every_id=sampled))
        return self._engine(source, replace(self.compute, offload=settings.offload), trained=False)

    def teacher(self, settings: DistillConfig) -> Callable[[list[Example]], list[Example]]:
        """A function that gives the step's examples the teacher's columns, if there is a teacher."""
        source = compatible_source(self.source, settings.teacher) if settings.teacher else None
        if settings.cache:
            weights = self.mesh.world.broadcast_object(source.fingerprint if source and self.mesh.is_rank0 else None)
            stored = StoredTeacher(settings, self.source, self.data, self.total, weights)
            return lambda examples: with_teacher(examples, stored.top(examples, self.step))
        if not source:
            return lambda examples: examples
        count, below = top_size(settings, self.source, source)
        precision = "bf16" if self.compute.precision == "fp8" else self.compute.precision  # as `teach` stores it
        engine = self._engine(source, replace(self.compute, precision=precision), trained=False)
        return lambda examples: with_teacher(examples, engine.topk_logprobs(examples, count, below))

    def steps(
        self, policy: Engine, evaluate: Evaluate, score: Evaluate | None = None, each_round: bool = False
    ) -> Iterator[list[Example]]:
        """Yields each step's examples. The loop's body updates the policy, and passes its metrics to `log`.

        `score` gives the loss of a step's examples, by which the end is compared with the start. With `each_round`, the
        policy is also evaluated and saved after the last step on each batch.
        """
        self._score = score
        self._begin()
        is_rank0, cold = self.mesh.is_rank0, self.folder.cold  # a cold start has accounted for its own time
        since = max(current.began, cold.stat().st_mtime if cold.exists() else 0)
        timings = StepLog(self.folder.timings if is_rank0 else None)
        self._clock = clock = Clock(self.config.run, self.mesh, timings, self.step, since, self.incidents)
        with sinks(self.folder, self.step, is_rank0) as others:
            self.metrics = MetricsLog(self.folder.metrics if is_rank0 else None, self.step, others)
            self.samples.rewind(self.step)
            current.stoppable = comm_stats.measured = True
            yield from self._steps(policy, evaluate, self.config.steps_per_batch * each_round, clock)
        self._close(policy, clock)

    def _steps(self, policy: Engine, evaluate: Evaluate, rounds: int, clock: Clock) -> Iterator[list[Example]]:
        settings, metrics, checkpoints = self.config.run, self.metrics, self._checkpoints
        guard = Guard(settings, self.folder.prefix, self.mesh, metrics.steps(), self.incidents)
        every = settings.eval_every or (math.ceil(self.total / _CHOICES) if settings.keep_best and not rounds else 0)
        # A run can also have been saved because this step's evaluation failed.
        if self.step == self.data.done or self._due(self.total, every, rounds):
            self._evaluate(policy, evaluate, metrics)
        last, before = min(settings.stop_at or self.total, self.total), time.perf_counter()

        with display.get()("step", self.step, self.total) as progress:
            while self.step < last:
                examples = self._next_batch()
                values = yield from guard.take(policy, self.step, examples, self._logged, self._undo())
                line = {"step": self.step, **_finite(values), **({} if "tokens" in values else sizes(examples))}
                if guard.skips and self.step == self.total and not policy.updates:
                    raise SaveAndAbort("nothing was learned, as every step with examples was skipped")
                line["seconds"], before = (now := time.perf_counter()) - before, now
                metrics.append(line | self.rates(examples, line["seconds"]))
                self._completed = self.step
                progress.update(self.step, line["tokens"], summary(line))

                if self._due(self.total, every, rounds):
                    self._evaluate(policy, evaluate, metrics)
                checkpoints.check()
                due, counted = (
                    clock.tick(self.step, checkpoints.cost(policy)),
                    self._due(last, settings.save_every, rounds),
                )
                if due.stop and self.step < last:
                    raise due.stop
                # Until there is an update, a checkpoint would only keep a corrected run from starting anew.
                if (counted or due.save) and (policy.updates or self.step == last):
                    checkpoints.start(
                        policy, self.step, self.unfinished, spare=not counted, last=self.step == self.total
                    )
                    clock.saved()

    def log(self, *metrics: Metrics) -> None:
        for group in metrics:
            self._pending |= group

    def may_stop(self) -> None:
        """Within a step, raises `Stop` if the run has been asked to, or is out of time."""
        if self._clock:
            self._clock.check()

    def salvage(self, prune: bool = True) -> str:
        """After a `SaveAndAbort` or a `Stop`, saves the last whole step, and says what there is to resume from."""
        if self._inner:
            return f"In the cold start: {self._inner.salvage(prune)}"
        self.step = self._completed
        if not (self._policy and self._policy.updates):
            return "There was no update to save yet"
        with suppress(RunError):  # it has had its warning
            self._checkpoints.finish()
        if self.step not in self.mesh.world.broadcast_object(self.folder.saved_steps()):
            self._checkpoints.start(self._policy, self.step, self.unfinished, False, prune)
            self._checkpoints.finish()
        return f"Step {self.step} is saved, and the same command goes on from it"

    def settle(self) -> None:
        """Call last, however the run has ended."""
        comm_stats.measured = False
        for run in filter(None, (self._inner, self)):
            run._checkpoints.settle()

    def _engine(
        self, source: ModelSource, compute: ComputeSettings, trained: bool, checkpoint: Path | None = None
    ) -> Engine:
        schedule, lora = (self.schedule, self.lora) if trained else (None, None)
        return Engine(source, compute, schedule, checkpoint, self.mesh, lora)

    def _next_batch(self) -> list[Example]:
        self.step = current.step = self.step + 1
        current.stepped()
        return self.data.batch(math.ceil(self.step / self.config.steps_per_batch))

    def _begin(self) -> None:
        automatic = recorded(self.config, self.compute, self.mesh)
        facts = {"total_steps": self.total, "automatic": automatic, "fingerprints": self._fingerprints.found}
        facts |= {"lora_tokens": list(self.source.spec.trained_ids), "end_token": self.source.end_token}
        if self.mesh.is_rank0:
            check_disk_space(self.folder, self.source.spec, self.step, self.total)
            self.folder.begin(facts)
        if self.folder.has_new_reward:
            self.incidents.warn(
                "reward", self.step, f"the reward has changed, and the run goes on with it after step {self.step}"
            )
        self.mesh.world.barrier()
        self.folder.check_shared(self.folder.path / "config.json")

    def _due(self, last: int, *periods: int) -> bool:
        return self.step == last or any(every and self.step % every == 0 for every in periods)

    def _logged(self) -> Metrics:
        metrics, self._pending = self._pending, {}
        return metrics

    def _undo(self) -> Callable[[], None]:
        unfinished, cut_samples = self.unfinished, self.samples.mark()

        def undo() -> None:
            self.unfinished = unfinished
            cut_samples()

        return undo

    @phase("evaluation")
    def _evaluate(self, policy: Engine, evaluate: Evaluate, metrics: MetricsLog) -> None:
        for split, examples in (
            ("valid", self.data.valid),
            ("test", self.data.test if self.step == self.total else ()),
        ):
            if examples and not self.mesh.world.broadcast_object(metrics.evaluated(self.step, split)):
                values = _finite(read_values(evaluate(examples)), f" on the {split} data")
                line = {"step": self.step, "split": split, "eval": values}
                log.info(f"step {self.step}, {split}: {summary(values)}")
                best = self.mesh.world.broadcast_object(badness(values) < metrics.least_badness())
                if split == "valid" and self.config.run.keep_best and best:
                    policy.export(self.folder.best, self.config.run.export_dtype)
                    line["best"] = True
                metrics.append(line)

    def _close(self, policy: Engine, clock: Clock) -> None:
        try:
            self._checkpoints.close()
        except RunError:  # it has had its warning, and the model is worth more than its checkpoint
            if self.step < self.total:
                raise
        if self.step < self.total:
            log.info(f"Stopped after step {self.step} of {self.total}. Run it again without run.stop_at to go on.")
            return
        policy.export(self.folder.model, self.config.run.export_dtype)
        if self.mesh.is_rank0:
            self.folder.report()
        again = float(self._score(self.data.batch(self.data.done + 1))["loss"]) if self._score else None
        log_summary(self.folder, self.metrics.lines, again, self.total - self.data.done, policy.updates, clock)
