"""The policy's replies to a batch of prompts, and their rewards."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import TextRow
from drivetrain.engine.hardware import synchronize
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import SaveAndAbort
from drivetrain.generation.request import Request
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.online.rewards.groups import Rollout, RolloutGroup, describe, record
from drivetrain.recipes.online.rewards.scoring import Rewards
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run

NO_TIME = {f"{phase}_seconds": 0.0 for phase in ("generate", "reward", "reference", "update")}
"""What a step's line says of the phases that it does not have."""


class Rollouts:
    """Samples and scores replies for an online run, and keeps an account of them."""

    def __init__(self, config: OnlineConfig, run: Run) -> None:
        self.config, self.run = config, run
        self.rewards = Rewards(config.reward, cast(RowDataset, run.data), run.mesh, run.compute.dtype)
        self._warned = False

    def sample(self, examples: list[Example], evaluation: bool = False) -> list[RolloutGroup]:
        """Each prompt's replies. All evaluations have the same seeds, so that they compare well."""
        run, prompts, groups = self.run, cast(list[Prompt], examples), []
        key = self.config.train.seed, "rollout", 0 if evaluation else run.round_number
        requests = [
            Request(each.tokens, derive_seed(*key, place), each.limit, each.sequences[0].images)
            for place, each in enumerate(prompts)
        ]
        with self.timed("generate"):
            for prompt, replies in zip(prompts, run.policy().generate(requests, self.config.sampling), strict=True):
                is_raw = isinstance(prompt.start, TextRow)
                texts = (run.source.renderer.reply_text(prompt.tokens, reply.content, is_raw) for reply in replies)
                groups.append([Rollout(prompt, *each) for each in zip(replies, texts, strict=True)])
        return groups

    def score(self, groups: list[RolloutGroup], evaluation: bool = False) -> Metrics:
        """Gives each reply its reward, saves a few to `samples.jsonl`, and returns the metrics that describe them."""
        run = self.run
        done = run.step if evaluation else run.step - 1
        epoch = done / (run.data.batches_per_epoch * self.config.online.updates)
        state = SimpleNamespace(global_step=done, max_steps=run.total_steps, epoch=epoch)
        with self.timed("reward"):
            logged = self.rewards.score(groups, state)
        for group in groups[: self.config.online.saved_prompts]:
            run.samples.append({"step": run.step, "evaluation": evaluation, **record(group)})
        return describe(groups) | logged

    def evaluate(self, prompts: list[Example]) -> Metrics:
        return self.score(self.sample(prompts, evaluation=True), evaluation=True)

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
                f"nothing was learned: in {plural(run.round_number, 'round')}, the replies to each prompt had tied "
                f"rewards (lately {lately}), so none ever ranked above another. {shown}"
                "Check the reward, or try easier prompts, more sampling.samples or more sampling.max_new_tokens"
            )
        if not self._warned:
            log.warning(f"step {run.step}: the replies to each prompt have tied rewards, so there is no update")
        self._warned = True

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Logs the seconds that a phase of the step takes."""
        began = time.perf_counter()
        yield
        synchronize(self.run.mesh.device)
        self.run.log({f"{phase}_seconds": time.perf_counter() - began})
