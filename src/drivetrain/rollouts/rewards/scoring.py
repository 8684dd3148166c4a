"""A task's reward functions and reward models, and the weighted sum of their scores."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from drivetrain.activity import phase
from drivetrain.config.rollouts import RewardConfig, function_name
from drivetrain.data.prompt import Prompt
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh
from drivetrain.rollouts.groups import Column, Rollout, RolloutBatch
from drivetrain.rollouts.rewards.classifier import LoadFrozen, RewardModel
from drivetrain.rollouts.rewards.function import RewardFunction, environment_scores
from drivetrain.rollouts.task import Task
from drivetrain.rollouts.tools.episodes import Episodes, on_rank0

_ENVIRONMENT = "get_reward()"


class RewardFunctions:
    """A task's reward functions, and its environments' own reward. All ranks call it, and get the same scores.

    Only the first rank loads the functions. It calls each with the whole batch, so that one with state, or with chance,
    does not notice the layout.
    """

    def __init__(self, task: Task, prompts: Iterable[Prompt], world: Group) -> None:
        own, has_environments = task.reward.function if world.rank == 0 else (), bool(task.episodes.environment)
        self.functions = [RewardFunction(each, prompts, task.run_file, has_environments) for each in own]
        self.names, self.world = _names(task.reward), world

    @phase("the rewards")
    def __call__(self, batch: RolloutBatch, state: Any, episodes: Episodes | None = None) -> RolloutBatch:
        """The batch with their scores, and with what they logged. `state` is their `trainer_state`."""
        columns, logged = on_rank0(self.world, lambda: self._scores(batch.rollouts, state, episodes))
        return replace(batch, columns=batch.columns | columns, logged=logged)

    def _scores(
        self, rollouts: list[Rollout], state: Any, episodes: Episodes | None
    ) -> tuple[dict[str, Column], dict[str, float]]:
        columns = {name: function(rollouts, state) for name, function in zip(self.names, self.functions, strict=False)}
        if episodes and (returned := episodes.rewards()):
            columns[_ENVIRONMENT] = environment_scores(returned, rollouts)
        return columns, {name: value for function in self.functions for name, value in function.metrics.items()}


class RewardModels:
    """A task's reward models. All ranks call it, and get the same scores."""

    def __init__(self, settings: RewardConfig, mesh: Mesh, compute: ComputeSettings, load: LoadFrozen) -> None:
        """`load` puts a model on the engine."""
        models = (RewardModel(name, settings.label, mesh, compute.dtype, load) for name in settings.model)
        self.models = dict(zip(_names(settings)[len(settings.function) :], models, strict=True))

    @phase("the rewards")
    def __call__(self, batch: RolloutBatch) -> RolloutBatch:
        """The batch with their scores."""
        columns = {name: model(batch.rollouts) for name, model in self.models.items()}
        return replace(batch, columns=batch.columns | columns)


def add_up(settings: RewardConfig, batch: RolloutBatch) -> None:
    """Gives each rollout its scores, and their weighted sum as its reward. An environment's own has the weight 1."""
    weights = dict(zip(_names(settings), settings.weights or (1.0,) * settings.count, strict=True))
    weights |= {_ENVIRONMENT: 1.0} if _ENVIRONMENT in batch.columns else {}
    for at, rollout in enumerate(batch.rollouts):
        rollout.parts = {name: batch.columns[name][at] for name in weights}
        terms = [weights[name] * part for name, part in rollout.parts.items() if part is not None]
        rollout.reward = math.fsum(terms) if terms else None


def _names(settings: RewardConfig) -> list[str]:
    """A name for each function and then for each model, with a number where two would be the same."""
    names = [*(function_name(function).rpartition(":")[2] for function in settings.function), *settings.model]
    return [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
