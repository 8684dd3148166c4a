"""An online run's rollouts: how far they run ahead, their replay, and the rounds that have nothing to learn from."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.engine.hardware import synchronize
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import LateInputError, SaveAndAbort
from drivetrain.parallel.roles import Pending
from drivetrain.recipes.online.ahead import AHEAD_FILE, read_ahead, write_ahead
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.rollouts.groups import RolloutBatch, RolloutGroup
from drivetrain.rollouts.tracking import RolloutClient, TaskDataset
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run

_PHASES = "generate", "reward", "reference", "update"


class RolloutManager:
    """Samples and scores replies for an online run, and keeps an account of them."""

    def __init__(self, config: OnlineConfig, run: Run) -> None:
        self.config, self.run, data = config, run, cast(TaskDataset, run.data)
        self.client = RolloutClient(run, data.task, config.sampling, data.typical)
        masked = " or were cut off" * config.preference.mask_truncated
        self.idle_reason = f"the rewards tied{masked and ', or all replies were cut off'}"
        self._tied, self._warned = f"tied rewards{masked}", False
        self._sampled: dict[int, Pending[RolloutBatch]] = {}  # by round, from the one that is being trained on
        self._scored: dict[int, Pending[RolloutBatch]] = {}
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        if run.saver.resumed_from and (path := run.saver.resumed_from / AHEAD_FILE).exists():
            prompts_of = cast(Callable[[int], list[Prompt]], run.data.batch)
            rounds = read_ahead(path, prompts_of, run.source.renderer, run.fingerprints.found["reward"])
            self._sampled = {number: Pending.of(batch) for number, batch in rounds.items()}
        if config.online.staleness:
            run.saver.files[AHEAD_FILE] = self._ahead_writer

    def begin_step(self) -> None:
        """Sets the time of each phase to 0, which is what a step's line says of those that it does not have."""
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._spent({})

    def generate_and_score(self, prompts: list[Example]) -> tuple[list[RolloutGroup], Metrics]:
        """Each prompt's replies with their rewards, and their metrics.

        It first starts every round up to `online.staleness` after this one, with the weights as they are now.
        """
        run, settings, now = self.run, self.config.online, self.run.round_number
        # A replay samples again, unless that would call tools twice, or take newer weights.
        first_kept = now if settings.functions or settings.staleness else now + 1
        self._sampled = {number: each for number, each in self._sampled.items() if number >= first_kept}
        self._scored = {number: each for number, each in self._scored.items() if number >= first_kept}
        for number in range(now, min(now + settings.staleness, math.ceil(run.total_steps / settings.updates)) + 1):
            if number not in self._sampled:
                self._sampled[number] = self.client.sample(run.data.batch(number) if number > now else prompts, number)
            if number not in self._scored:
                self._scored[number] = self.client.score(self._sampled[number], number)
        batch, metrics = self.client.finish(self._scored[now])
        self._spent(batch.seconds)
        if self.config.preference.loss != "distill" and "reward" not in metrics:
            raise LateInputError("the environment has no get_reward; give it one, or set reward.function")
        self.client.save(batch.groups)
        return batch.groups, metrics

    def _ahead_writer(self) -> Callable[[Path], None]:
        """What writes the rounds after this step's into its checkpoint. In that thread it waits for the samplers."""
        later = {number: each for number, each in self._sampled.items() if number > self.run.round_number}

        def write(path: Path) -> None:
            rounds = {}
            for number, sampled in later.items():
                with suppress(SaveAndAbort):  # a resumed run samples it again
                    rounds[number] = sampled.on_rank0()
            write_ahead(path, rounds, self.run.fingerprints.found["reward"])

        return write

    def check_ties(self, current: Round) -> None:
        """Warns of a round without examples, and ends a run that has had nothing else."""
        if current.examples:
            return
        run, reward = self.run, current.metrics["reward"]
        lately = "none at all" if reward is None else f"{reward:.4g} on average"
        is_late = run.step == run.total_steps or run.round_number >= self.config.online.patience
        if is_late and not run.policy().updates:
            shown = f"{run.samples.path} shows some. " if run.samples.path and self.config.online.saved_prompts else ""
            raise SaveAndAbort(
                f"nothing was learned: in {plural(run.round_number, 'round')}, the replies to each prompt had "
                f"{self._tied} (lately {lately}), so none ever ranked above another. {shown}"
                "Check the reward, or try easier prompts, more sampling.samples or more sampling.max_new_tokens"
            )
        if not self._warned:
            log.warning(f"step {run.step}: the replies to each prompt have {self._tied}, so there is no update")
        self._warned = True

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the time within to a phase of this step."""
        began = time.perf_counter()
        yield
        synchronize(self.run.mesh.device)
        self._spent({phase: time.perf_counter() - began})

    def _spent(self, seconds: dict[str, float]) -> None:
        self._seconds = {phase: before + seconds.get(phase, 0) for phase, before in self._seconds.items()}
        self.run.log({f"{phase}_seconds": total for phase, total in self._seconds.items()})
