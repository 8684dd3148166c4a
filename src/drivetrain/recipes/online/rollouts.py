"""What a recipe that trains on its own replies needs besides a `Run`: rounds, their timing, samples and ties."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast

import torch

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import TextRow
from drivetrain.engine.engine import Engine, Metrics
from drivetrain.errors import SaveAndAbort
from drivetrain.generation.scheduler import Request
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.online.rewards.groups import Rollout, RolloutGroup, describe, record
from drivetrain.recipes.online.rewards.scoring import Rewards
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run, sizes

_PHASES = ("generate", "reward", "reference", "update")


class Rounds:
    """A round is one batch of rollouts, and the steps that train on it."""

    def __init__(self, config: OnlineConfig, run: Run) -> None:
        self.config, self.run = config, run
        self.rewards = Rewards(config.reward, cast(RowDataset, run.data), run.mesh, run.compute.dtype)
        self._seconds: dict[str, float] = {}
        self._warned = False

    @property
    def number(self) -> int:
        return math.ceil(self.run.step / self.config.online.updates)

    def steps(self, policy: Engine, learn: Callable[[list[RolloutGroup]], list[Example]]) -> Iterator[list[Example]]:
        """Yields the examples for each step that has any. Once a round, `learn` makes them from new rollouts."""
        run = self.run
        for prompts in run.steps(policy, lambda prompts: self._roll_out(policy, prompts, None)[1]):
            self._seconds = dict.fromkeys(_PHASES, 0.0)
            if not (current := run.unfinished):
                groups, metrics = self._roll_out(policy, prompts, self.number)
                with self._timed("reference"):
                    current = Round(learn(groups), metrics)
            if current.examples:
                with self._timed("update"):
                    yield current.examples
            else:
                run.log(policy.skip())
                self._tied(policy, current)
            run.log(current.metrics, {f"{name}_seconds": value for name, value in self._seconds.items()})
            run.log(sizes(current.examples))
            run.unfinished = current if run.step % self.config.online.updates else None

    def _roll_out(
        self, policy: Engine, examples: list[Example], number: int | None
    ) -> tuple[list[RolloutGroup], Metrics]:
        """Without a round's number it is an evaluation. Those all have the same seeds, so that they compare well."""
        run, prompts, groups = self.run, cast(list[Prompt], examples), list[RolloutGroup]()
        seeds = (derive_seed(self.config.train.seed, "rollout", number or 0, place) for place in range(len(prompts)))
        requests = [Request(prompt.tokens, seed, prompt.limit) for prompt, seed in zip(prompts, seeds, strict=True)]
        with self._timed("generate"):
            for prompt, replies in zip(prompts, policy.generate(requests, self.config.sampling), strict=True):
                said = (reply.tokens[: len(reply.tokens) - reply.stopped] for reply in replies)
                texts = (
                    run.source.renderer.reply_text(prompt.tokens, s, isinstance(prompt.start, TextRow)) for s in said
                )
                groups.append([Rollout(prompt, *each) for each in zip(replies, texts, strict=True)])
        with self._timed("reward"):
            done = run.step - (number is not None)
            epoch = done / (run.data.batches_per_epoch * self.config.online.updates)
            logged = self.rewards.score(groups, SimpleNamespace(global_step=done, max_steps=run.total, epoch=epoch))
        for group in groups[: self.config.online.saved_prompts]:
            run.samples.append({"step": run.step, "evaluation": number is None, **record(group)})
        return groups, describe(groups) | logged

    def _tied(self, policy: Engine, current: Round) -> None:
        run, reward = self.run, current.metrics["reward"]
        lately = "none at all" if reward is None else f"{reward:.4g} on average"
        if not policy.updates and (run.step == run.total or self.number >= self.config.online.patience):
            shown = f"{run.samples.path} shows some. " if run.samples.path and self.config.online.saved_prompts else ""
            raise SaveAndAbort(
                f"nothing was learned: in {plural(self.number, 'round')}, the replies to each prompt had tied rewards "
                f"(lately {lately}), so none ever ranked above another. {shown}"
                "Check the reward, or try easier prompts, more sampling.samples or more sampling.max_new_tokens"
            )
        if not self._warned:
            log.warning(f"step {run.step}: the replies to each prompt have tied rewards, so there is no update")
        self._warned = True

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.run.mesh.device.type == "cuda":
            torch.cuda.synchronize()
        self._seconds[phase] = time.perf_counter() - began
