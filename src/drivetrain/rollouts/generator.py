"""Samples a policy's replies to a task's prompts, and scores them."""

import statistics
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import TextRow
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.generation.request import OnToken, Request
from drivetrain.parallel.dims import POLICY
from drivetrain.parallel.mesh import Mesh
from drivetrain.rollouts.groups import Rollout, RolloutBatch, RolloutGroup
from drivetrain.rollouts.rewards.classifier import LoadFrozen
from drivetrain.rollouts.rewards.scoring import RewardFunctions, RewardModels, add_up
from drivetrain.rollouts.task import Task
from drivetrain.rollouts.tools.episodes import Episodes
from drivetrain.seeds import derive_seed


class RolloutGenerator:
    """The part of a task that one role's ranks do, which is all of it unless other roles have workers of their own.

    Reward functions run on `reward.workers`, or else where the replies are sampled. Beside tools they always run there,
    since they share the tools' globals and environments. All ranks make the same calls, and get the same rollouts.
    """

    def __init__(
        self,
        task: Task,
        settings: SamplingConfig,
        prompts: Iterable[Prompt],
        mesh: Mesh,
        compute: ComputeSettings,
        load: LoadFrozen,
        apart: Collection[str] = (),
    ) -> None:
        """`prompts` are all that it will get. They are gone through several times, and not kept.

        `load` puts a reward model on the engine, and `apart` names the roles that have their own workers.
        """
        self.task, self.settings = task, settings
        samples, scores = (mesh.role == (role if role in apart else POLICY) for role in ("sampling", "reward"))
        calls = scores if "reward" in apart and not task.tools else samples
        self.episodes = Episodes(*task.tools, task.episodes, mesh.world) if task.tools and samples else None
        self.functions = RewardFunctions(task, prompts, mesh.world) if calls else None
        self.models = RewardModels(task.reward, mesh, compute, load) if scores else None
        if self.episodes:
            weakref.finalize(self, self.episodes.close)

    def sample(
        self, policy: Engine, prompts: list[Prompt], seeds: list[int], state: Any, watch: OnToken = None
    ) -> RolloutBatch:
        """Each prompt's replies, which depend on its seed and the weights.

        Episodes get their functions' scores at once, as the next batch reuses their environments. `state` is the
        functions' `trainer_state`.
        """
        began = time.perf_counter()
        if not (self.episodes and self.functions):
            return RolloutBatch(self._replies(policy, prompts, seeds, watch)).timed("generate", began)
        batch = RolloutBatch(self._with_tools(self.episodes, policy, prompts, seeds, watch)).timed("generate", began)
        began = time.perf_counter()
        batch = self.functions(batch, state, self.episodes).timed("reward", began)
        for rollout in batch.rollouts:
            rollout.environment = None
        return batch

    def with_functions(self, batch: RolloutBatch, state: Any) -> RolloutBatch:
        """The batch with the reward functions' scores, if those are still to be found, and by this role."""
        began = time.perf_counter()
        return self.functions(batch, state).timed("reward", began) if self.functions and not self.episodes else batch

    def with_models(self, batch: RolloutBatch) -> RolloutBatch:
        """The batch with the reward models' scores, if this role has the models."""
        began = time.perf_counter()
        return self.models(batch).timed("reward", began) if self.models else batch

    def finish(self, batch: RolloutBatch) -> RolloutBatch:
        """On the policy's ranks, adds what scores are missing, and gives each rollout its reward."""
        add_up(self.task.reward, batch := self.with_models(batch))
        return batch

    def _replies(self, policy: Engine, prompts: list[Prompt], seeds: list[int], watch: OnToken) -> list[RolloutGroup]:
        groups, renderer = [], self.task.source.renderer
        replies = policy.generate(list(map(_request, prompts, seeds)), self.settings, watch)
        for prompt, group in zip(prompts, replies, strict=True):
            is_raw = isinstance(prompt.start, TextRow)
            groups.append([Rollout(prompt, r, renderer.reply_text(prompt.tokens, r.content, is_raw)) for r in group])
        return groups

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


def in_parts(
    scored: Callable[[list[Prompt], list[int]], RolloutBatch], prompts: list[Prompt], seeds: list[int], size: int
) -> tuple[list[RolloutGroup], dict[str, float]]:
    """Samples and scores `size` prompts at a time. It returns all groups, and the means of what was logged."""
    groups, logged = list[RolloutGroup](), dict[str, list[float]]()
    for start in range(0, len(prompts), size):
        batch = scored(prompts[start : start + size], seeds[start : start + size])
        for name, value in batch.logged.items():
            logged.setdefault(name, []).extend([value] * len(batch.groups))
        groups += batch.groups
    return groups, {name: statistics.mean(values) for name, values in logged.items()}


def _request(prompt: Prompt, seed: int) -> Request:
    return Request(prompt.tokens, seed, prompt.limit, prompt.sequences[0].images)
