"""An online run's rollouts: their timing, their replay, and the rounds that have nothing to learn from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.engine.hardware import synchronize
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import LateInputError, SaveAndAbort
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.rollouts.groups import RolloutGroup
from drivetrain.rollouts.tracking import RunSampler, TaskDataset
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run

NO_TIME = {f"{phase}_seconds": 0.0 for phase in ("generate", "reward", "reference", "update")}
"""What a step's line says of the phases that it does not have."""


class Rollouts:
    """Samples and scores replies for an online run, and keeps an account of them."""

    def __init__(self, config: OnlineConfig, run: Run) -> None:
        self.config, self.run, data = config, run, cast(TaskDataset, run.data)
        self.sampler = RunSampler(run, data.task, config.sampling, data)
        masked = " or were cut off" * config.preference.mask_truncated
        self.idle_reason = f"the rewards tied{masked and ', or all replies were cut off'}"
        self._tied, self._warned = f"tied rewards{masked}", False
        self._episodes: tuple[int, list[RolloutGroup], Metrics] | None = None  # of the latest step, with its number

    def scored(self, prompts: list[Example]) -> tuple[list[RolloutGroup], Metrics]:
        """Each prompt's replies with their rewards, and their metrics. A replay takes the same episodes again."""
        if self._episodes and self._episodes[0] == self.run.step:
            _, groups, metrics = self._episodes
        else:
            with self.timed("generate"):
                groups = self.sampler.sample(prompts)
            with self.timed("reward"):
                metrics = self.sampler.score(groups)
            self._episodes = (self.run.step, groups, metrics) if self.config.online.functions else None
        if self.config.preference.loss != "distill" and "reward" not in metrics:
            raise LateInputError("the environment has no get_reward; give it one, or set reward.function")
        self.sampler.save(groups)
        return groups, metrics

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
        """Logs the seconds that a phase of the step takes."""
        began = time.perf_counter()
        yield
        synchronize(self.run.mesh.device)
        self.run.log({f"{phase}_seconds": time.perf_counter() - began})
