"""One training run. Resuming, saving, evaluating and exporting are written here once, for every recipe."""

import copy
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from drivetrain.activity import current, phase
from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.export import export_model
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ReferenceConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import Loss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.engine.scoring import BaseModelReference
from drivetrain.engine.step_result import Metrics, read_values
from drivetrain.errors import CallbackFailed, InputError, RunError, SaveAndAbort
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import Mesh
from drivetrain.storage import discard
from drivetrain.training.automatic import choose_compute, recorded
from drivetrain.training.batch_source import BatchSource, total_steps
from drivetrain.training.cold_start import cold_source
from drivetrain.training.disk_space import check_disk_space
from drivetrain.training.evaluation import Evaluate, evaluation_line, evaluation_period
from drivetrain.training.fingerprints import Fingerprints
from drivetrain.training.folder import RunFolder
from drivetrain.training.guard import Attempt, Guard, Update
from drivetrain.training.memory import RunMemory
from drivetrain.training.monitoring.clock import Clock
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import MetricsLog, StepLog, finite, not_finite
from drivetrain.training.monitoring.progress import display, summary
from drivetrain.training.monitoring.sinks import check_sinks, sinks
from drivetrain.training.monitoring.summary import log_start, log_summary
from drivetrain.training.recipe import Recipe
from drivetrain.training.roles import RemoteReference, Roles, RoleStart
from drivetrain.training.rounds import Round
from drivetrain.training.saver import Saver

_RESERVED = {"step", "loss", "grad_norm", "lr", "tokens", "targets", "seconds", "skipped", "eval", "split", "best"}

Callback = Callable[[Metrics], Any]
"""A function that gets each line of the metrics on rank 0. If it returns true, the run ends there."""


class Run:
    """A training run, as a recipe sees it. Every rank has one, and makes the same calls.

    A recipe loads its models with `policy` and `reference`, loops over `steps`, and calls `update` once in each.
    """

    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        source: ModelSource,
        data: BatchSource,
        mesh: Mesh,
        fingerprints: Fingerprints | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.recipe, self.folder, self.source, self.data, self.mesh = recipe, folder, source, data, mesh
        self.config = config = folder.config
        self.lora = config.lora if config.lora.rank else None
        check_sinks(config.run)
        self.fingerprints, self._callback = fingerprints or Fingerprints(folder, source, data, mesh.world), callback
        if folder.saved_steps():
            source.train_tokens(folder.record.get("lora_tokens", []))
        else:
            source.open()
        self.total_steps = total_steps(config, data)
        """The number of the last step. A callback or `run.patience` may lower it."""
        self.schedule = LrSchedule(config.optim, self.total_steps, data.start_step)
        self.memory = RunMemory(recipe, folder, source.spec, data.sample(), self.total_steps, mesh)
        self.compute = self.memory.lowered(choose_compute(config, self.memory.estimate, data, mesh, folder.record))
        self.is_writer = mesh.is_rank0
        self.samples, self.metrics = StepLog(folder.samples if mesh.is_rank0 else None), MetricsLog(None, 0)
        self.incidents = Incidents(folder.outer if mesh.is_rank0 else None)
        self.throughput: Callable[[Sequence[Example], float], Metrics] = lambda examples, seconds: {}
        """What a step's line says about its speed, given its batch and its seconds."""
        self.idle_reason = "they had no examples"
        """Why steps made no update, for the closing message."""
        self.loop_finished = False
        """Whether the loop over `steps` has run to its end."""
        self._policy: Engine | None = None
        self._clock: Clock | None = None
        self._inner: Run | None = None
        self._cold: Path | None = None  # the cold start's model, once that is the source
        self.saver = Saver(folder, mesh, self.incidents, data.start_step)
        self.roles = Roles(config, mesh, self._role_start)
        self.step = current.step = self.saver.step
        """The step that is being taken, counted from 1. Before the loop, it is the last that was completed."""
        self._planned = self.total_steps
        if folder.record.get("ended_at") == self.step and folder.record["total_steps"] == self.total_steps:
            self.total_steps = self.step  # the run had been ended early, and only its export is left to do
        self._batches: dict[int, Sequence[Example]] = {}  # this step's, and the next, which is being read
        # The state of the attempt that is under way:
        self._max_loss: float | None = None
        self._update: Update | None = None
        self._round: Round | None = None
        self._logged: Metrics = {}
        log_start(self)

    def policy(self) -> Engine:
        """The model to train, as the last checkpoint left it."""
        if self._policy is None:
            if self.lora:  # its checkpoints hold only the adapters
                self.fingerprints.add("base", self.source)
            self._policy = self._engine(self.source, self.compute, trained=True)
        return self._policy

    def reference(self, sampled: bool = False) -> Engine | BaseModelReference | RemoteReference:
        """The frozen reference, which has `logprobs`: `reference.source`, or else the policy as it started.

        `sampled` says that it scores the policy's own replies, in which even a padding row's id can occur.
        """
        if self.config.reference_is_base:
            return BaseModelReference(self.policy())
        settings = self.config.reference_settings or ReferenceConfig()
        source = compatible_source(self.source, settings.source, every_id=sampled)
        self.fingerprints.add("reference", source)
        return self.roles.reference(sampled) or self.frozen(source, offload=settings.offload)

    def frozen(self, source: ModelSource, **compute: Any) -> Engine:
        """Another model under the run's layout, which is not trained. `compute` replaces some `ComputeSettings`."""
        return self._engine(source, replace(self.compute, **compute), trained=False)

    def steps(
        self, evaluate: Evaluate | None = None, train_loss: Evaluate | None = None, each_round: bool = False
    ) -> Iterator[Sequence[Example]]:
        """Yields each step's batch. The loop's body calls `update` once, and may be run again for a replay.

        `evaluate` scores the held-out sets. `train_loss` scores a step's batch, to compare the end with the start.
        With `each_round`, the policy is also evaluated and saved after the last step of each round.
        """
        if evaluate is None and (self.data.valid or self.data.test):
            raise InputError(f"{self.recipe.name} gives run.steps no way to evaluate, so it takes no held-out data")
        policy = self.policy()
        self.roles.wait()
        self._begin()
        is_rank0, cold = self.mesh.is_rank0, self.folder.cold  # a cold start has accounted for its own time
        since = max(current.began, cold.stat().st_mtime if cold.exists() else 0)
        timings = StepLog(self.folder.timings if is_rank0 else None)
        saved = self.saver.on_disk.last_saved
        self._clock = clock = Clock(self.config.run, self.mesh, timings, self.step, since, self.incidents, saved)
        with sinks(self.folder, self.step, is_rank0) as others:
            self.metrics = MetricsLog(self.folder.metrics if is_rank0 else None, self.step, others)
            self.samples.rewind(self.step)
            current.stoppable = comm_stats.measured = True
            yield from self._steps(policy, evaluate, self.config.steps_per_round if each_round else 0, clock)
        self._close(policy, train_loss, clock)
        self.loop_finished = True

    def update(self, examples: Sequence[Example], loss: Loss) -> None:
        """Takes this step: the loss's gradient on the examples, and the optimizer's update, under the guard.

        Without examples, only the learning rate's schedule moves on.
        """
        if self._max_loss is None or self._update:
            raise InputError("run.update belongs in the loop over run.steps, once in each turn")
        policy = self.policy()
        result = policy.step(policy.forward_backward(examples, loss), self._max_loss) if examples else None
        self._update = Update(examples, loss, result)

    def log(self, metrics: Metrics) -> None:
        """Adds numbers to this step's line of `metrics.jsonl`. One that is not finite is written as null."""
        for name, value in metrics.items():
            if name in _RESERVED:
                raise InputError(f"run.log cannot take the name {name}, which the run's own metrics have")
            if not (value is None or isinstance(value, Real) or getattr(value, "shape", None) == ()):
                raise InputError(f"run.log takes single numbers, and {name} is a {type(value).__name__}")
            self._logged[name] = value.item() if isinstance(value, np.generic | np.ndarray) else value

    @property
    def round_number(self) -> int:
        """The batch that this step trains on, counted from 1."""
        return math.ceil(self.step / self.config.steps_per_round)

    def round(self, collect: Callable[[list[Example]], Round], batch: Sequence[Example]) -> Round:
        """This step's round. Only its first step calls `collect` on the batch, and checkpoints keep the result."""
        self._round = self.saver.unfinished or collect(list(batch))
        self.log(self._round.metrics)
        return self._round

    def run_cold_start(self, recipe: Recipe, config: RecipeConfig, data: BatchSource) -> None:
        """Takes another run to its end, inside this one's folder. This one then starts from that one's model."""
        if not self.step:  # this also clears away what a start with another config left
            self._begin()
        folder = self.folder.inner(config)
        if not self.mesh.world.broadcast_object(folder.finished):
            if self.step:
                raise InputError(f"{folder.model} is missing, and the run cannot be resumed without it")
            log.info(f"The cold start, in {folder.path}:")
            try:
                self._inner = Run(recipe, folder, self.source, data, self.mesh)
                recipe.train(folder.config, self._inner)
                self._inner = None
            finally:
                folder.unlock()
        if self.is_writer:
            discard(folder.path / "checkpoints")
        self.folder.check_shared(folder.model)
        self.source, self._cold = cold_source(self.config, self.source, folder.model, self.folder.started), folder.model

    def export_initial_model(self) -> None:
        """Exports the model as it is before the first step, to `cold/`. That is for a run without a cold start."""
        if not self.step:
            self._begin()
            if self.is_writer:
                export_model(self.folder.cold, self.source, self.source.tensors(), "float32")

    def check_for_stop(self) -> None:
        """Within a step, raises `StopRequested` if the run has been asked to, or is out of time."""
        if self._clock:
            self._clock.check()

    def save_last_step(self, prune: bool = True) -> str:
        """After a `SaveAndAbort` or a `StopRequested`, saves the last whole step, and says what can be resumed."""
        if self._inner:
            return f"In the cold start: {self._inner.save_last_step(prune)}"
        self.step = self.saver.step
        if not (self._policy and self._policy.updates):
            return "There was no update to save yet"
        self.saver.save_now(self._policy, prune)
        return f"Step {self.step} is saved, and the same command goes on from it"

    def join_saves(self) -> None:
        """Waits until nothing writes to the folder any more. Call it last, however the run has ended."""
        comm_stats.measured = False
        for run in filter(None, (self._inner, self)):
            run.saver.on_disk.join()

    def _steps(
        self, policy: Engine, evaluate: Evaluate | None, round_steps: int, clock: Clock
    ) -> Iterator[Sequence[Example]]:
        settings, saver = self.config.run, self.saver
        guard = Guard(settings, self.folder.prefix, policy, self.metrics.steps(), self.incidents)
        every = evaluation_period(settings, self.total_steps, round_steps > 0)
        # A run can also have been saved because this step's evaluation failed.
        if self.step == self.data.start_step or self._due(self.total_steps, every, round_steps):
            self._evaluate(evaluate)
        before = time.perf_counter()

        with display.get()("step", self.step, self.total_steps) as progress:
            while self.step < self._stop_step:
                batch = self._next_batch()
                attempt = partial(self._attempt, batch, guard.traces)
                values = yield from guard.take(self.step, attempt, self.samples.mark())
                line = {"step": self.step, **finite(values)}
                if guard.skips and self.step == self.total_steps and not policy.updates:
                    raise SaveAndAbort("nothing was learned, as every step with examples was skipped")
                now = time.perf_counter()
                line["seconds"], before = now - before, now
                self._append(line | self.throughput(batch, line["seconds"]))
                saver.complete(self.step, self._round)
                progress.update(self.step, line["tokens"], summary(line))

                if self._due(self.total_steps, every, round_steps):
                    self._evaluate(evaluate)
                due = saver.tick(policy, clock, round_steps > 0)
                if due.stop and self.step < self._stop_step:
                    raise due.stop
                counted = self._due(self._stop_step, settings.save_every, round_steps)
                # Until there is an update, a checkpoint would only keep a corrected run from starting anew.
                if (counted or due.save) and (policy.updates or self.step == self._stop_step):
                    saver.save(policy, clock, spare=not counted, last=self.step == self.total_steps)
                elif due.copy:
                    saver.copy(policy, clock)

    def _attempt(
        self, batch: Sequence[Example], traced: bool, max_loss: float
    ) -> Generator[Sequence[Example], None, Attempt]:
        """Runs the body of the recipe's loop once."""
        self._max_loss, self._update, self._logged = max_loss, None, {}
        with comm_stats.tracing(traced) as trace:
            yield batch
        self._max_loss, update = None, self._update
        if update is None:
            raise InputError(f"{self.recipe.name} did not call run.update in step {self.step}")
        values = update.result.metrics if update.result else self.policy().skip()
        tokens, targets, _ = self.policy().share.totals(update.examples)
        logged = {name: None if not_finite({name: x}) else x for name, x in read_values(self._logged).items()}
        return Attempt(update, values | {"tokens": tokens, "targets": targets} | logged, trace)

    def _append(self, line: Metrics) -> None:
        """Writes a line of the metrics. If the callback says so, this step becomes the last."""
        self.metrics.append(line)
        if self._callback:
            try:
                with phase("a callback", foreign=self.mesh.is_rank0):
                    ends = self.mesh.is_rank0 and bool(self._callback(copy.deepcopy(line)))
            except Exception as error:
                raise CallbackFailed from error
            self._end_if(ends, "A callback")

    def _end_if(self, ends: bool, cause: str) -> None:
        """Makes this step the last, if rank 0 says so."""
        if self.mesh.world.broadcast_object(ends) and self.step < self.total_steps:
            log.info(f"{cause} has ended the run after step {self.step} of {self.total_steps}.")
            self.total_steps = self.step
            if self.mesh.is_rank0:
                self.folder.amend({"ended_at": self.step})

    @property
    def _stop_step(self) -> int:
        """The step after which this command ends."""
        return min(self.config.run.stop_at or self.total_steps, self.total_steps)

    def _engine(self, source: ModelSource, compute: ComputeSettings, trained: bool) -> Engine:
        engine = self._trained_engine(source, compute) if trained else Engine(source, compute, mesh=self.mesh)
        engine.on_out_of_memory = self.memory.on_out_of_memory
        return engine

    def _role_start(self) -> RoleStart:
        """The policy's context ranks share a microbatch, and a role has none."""
        compute = replace(self.compute, micro_tokens=math.ceil(self.compute.micro_tokens / self.mesh.dims.cp))
        inputs = dict(self.data.commits), dict(self.fingerprints.found), list(self.source.spec.trained_ids)
        return RoleStart(self.folder.started, *inputs, self._cold, compute)

    def _trained_engine(self, source: ModelSource, compute: ComputeSettings) -> Engine:
        checkpoint = self.saver.resumed_from
        inherited = None if checkpoint else self.data.optimizer_state()
        engine = Engine(source, compute, self.schedule, checkpoint, self.mesh, self.lora)
        self.saver.restore(engine)
        if inherited:
            engine.take_over(inherited.read, inherited.steps)
        return engine

    def _next_batch(self) -> Sequence[Example]:
        self.step = current.step = self.step + 1
        current.stepped()
        rounds = {
            math.ceil(step / self.config.steps_per_round) for step in (self.step, min(self.step + 1, self._stop_step))
        }
        self._batches = {n: self._batches.get(n) or self.data.step_batch(n) for n in sorted(rounds)}
        self.policy().share.prefetch(self._batches.values())
        return self._batches[self.round_number]

    def _begin(self) -> None:
        """Writes `config.json`, which is the first thing in the run folder."""
        automatic = recorded(self.config, self.compute, self.mesh)
        facts = {"total_steps": self._planned, "automatic": automatic, "fingerprints": self.fingerprints.found}
        facts |= {"lora_tokens": list(self.source.spec.trained_ids), "end_token": self.source.end_token}
        if self.data.commits:
            facts["data_commits"] = dict(self.data.commits)
        if self.source.spec.num_labels:
            facts["num_labels"] = self.source.spec.num_labels
        if self.total_steps < self._planned:
            facts["ended_at"] = self.total_steps
        if self.mesh.is_rank0:
            check_disk_space(self.folder, self.source.spec, self.step, self.total_steps)
            self.folder.begin(facts)
        if self.folder.has_new_reward:
            message = f"the reward has changed, and the run goes on with it after step {self.step}"
            self.incidents.warn("reward", self.step, message)
        self.mesh.world.barrier()
        self.folder.check_shared(self.folder.path / "config.json")

    def _due(self, last: int, *periods: int) -> bool:
        """Whether this step is the last, or ends one of these periods."""
        return self.step == last or any(every and self.step % every == 0 for every in periods)

    def _evaluate(self, evaluate: Evaluate | None) -> None:
        for split, examples in (("valid", self.data.valid), ("test", self.data.test)):
            wanted = examples and (split == "valid" or self.step == self.total_steps)
            if evaluate and wanted and not self.mesh.world.broadcast_object(self.metrics.evaluated(self.step, split)):
                line = evaluation_line(self.policy(), evaluate, examples, split, self.step, self.metrics, self.folder)
                self._append(line)
            if split == "valid" and (patience := self.config.run.patience):
                self._end_if(self.metrics.evaluations_since_best() >= patience, "With no better score, run.patience")

    def _close(self, policy: Engine, train_loss: Evaluate | None, clock: Clock) -> None:
        """Waits for the last checkpoint. After the last step, it also exports the model and sums the run up."""
        try:
            self.saver.on_disk.close()
        except RunError:  # it has had its warning, and the model is worth more than its checkpoint
            if self.step < self.total_steps:
                raise
        if self.step < self.total_steps:
            advice = "Run it again without run.stop_at to go on."
            log.info(f"Stopped after step {self.step} of {self.total_steps}. {advice}")
            return
        policy.export(self.folder.model, self.folder.export_settings(self.step))
        if self.mesh.is_rank0:
            self.folder.finish()
        self.mesh.world.barrier()
        again = float(train_loss(self.data.step_batch(self.data.start_step + 1))["loss"]) if train_loss else None
        log_summary(self, clock, again)
