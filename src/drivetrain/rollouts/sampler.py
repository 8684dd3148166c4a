"""Samples a policy's replies to a task's prompts, and scores them."""

import statistics
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import TextRow
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.generation.request import OnToken, Request
from drivetrain.parallel.mesh import Mesh
from drivetrain.rollouts.groups import Rollout, RolloutGroup
from drivetrain.rollouts.rewards.classifier import LoadFrozen
from drivetrain.rollouts.rewards.scoring import Rewards
from drivetrain.rollouts.task import Task
from drivetrain.rollouts.tools.episodes import Episodes
from drivetrain.seeds import derive_seed


class Sampler:
    """A task with its rewards loaded. All ranks make the same calls, and get the same rollouts."""

    def __init__(
        self,
        task: Task,
        settings: SamplingConfig,
        prompts: Iterable[Prompt],
        mesh: Mesh,
        compute: ComputeSettings,
        load: LoadFrozen,
    ) -> None:
        """`prompts` are all that it will get. They are gone through several times, and not kept.

        `load` puts a reward model on the engine.
        """
        self.task, self.settings = task, settings
        self.episodes = Episodes(*task.tools, task.episodes, mesh.world) if task.tools else None
        self.rewards = Rewards(task, prompts, mesh, compute, load)
        if self.episodes:
            weakref.finalize(self, self.episodes.close)

    def sample(
        self, policy: Engine, prompts: list[Prompt], seeds: list[int], watch: OnToken = None
    ) -> list[RolloutGroup]:
        """Each prompt's replies, which depend on its seed and the weights."""
        if self.episodes:
            return self._with_tools(self.episodes, policy, prompts, seeds, watch)
        groups, renderer = [], self.task.source.renderer
        replies = policy.generate(list(map(_request, prompts, seeds)), self.settings, watch)
        for prompt, group in zip(prompts, replies, strict=True):
            is_raw = isinstance(prompt.start, TextRow)
            groups.append([Rollout(prompt, r, renderer.reply_text(prompt.tokens, r.content, is_raw)) for r in group])
        return groups

    def score(self, groups: list[RolloutGroup], state: Any) -> dict[str, float]:
        """`Rewards.score`, for the groups that were sampled last."""
        return self.rewards.score(groups, state, self.episodes)

    def evaluate(
        self, policy: Engine, prompts: list[Prompt], seeds: list[int], state: Any, size: int, watch: OnToken = None
    ) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Samples and scores `size` prompts at a time. It returns all groups, and the means of what was logged."""
        groups, logged = list[RolloutGroup](), dict[str, list[float]]()
        for start in range(0, len(prompts), size):
            found = self.sample(policy, prompts[start : start + size], seeds[start : start + size], watch)
            for name, value in self.score(found, state).items():
                logged.setdefault(name, []).extend([value] * len(found))
            groups += found
        return groups, {name: statistics.mean(values) for name, values in logged.items()}

    def _with_tools(
        self, episodes: Episodes, policy: Engine, prompts: list[Prompt], seeds: list[int], watch: OnToken
    ) -> list[RolloutGroup]:
        samples = self.settings.samples
        each = episodes.start(prompts, samples)
        requests, settings = list(map(_request, prompts, seeds)), self.settings
        if episodes.toolbox.factories:  # each episode has its own prompt
            own = [derive_seed(seed, "episode", number) for seed in seeds for number in range(samples)]
            requests, settings = list(map(_request, each, own)), settings.model_copy(update={"samples": 1})
        replies = [reply for group in policy.generate(requests, settings, watch, episodes) for reply in group]
        rollouts = []
        for at, (reply, told) in enumerate(zip(replies, episodes.finish(replies), strict=True)):
            reply = replace(reply, stopped=False) if told.cut_off else reply
            environment = episodes.episodes[at].environment if episodes.episodes else None
            rollouts.append(Rollout(each[at], reply, told.messages[-1]["content"], told, environment))
        return [rollouts[at : at + samples] for at in range(0, len(rollouts), samples)]


def _request(prompt: Prompt, seed: int) -> Request:
    return Request(prompt.tokens, seed, prompt.limit, prompt.sequences[0].images)
