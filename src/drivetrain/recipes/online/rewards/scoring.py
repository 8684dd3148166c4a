"""The weighted sum of a run's rewards, which every rank ends up with."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch

from drivetrain.activity import phase
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.errors import SaveAndAbort
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.online.config import RewardConfig, function_name
from drivetrain.recipes.online.rewards.classifier import RewardModel
from drivetrain.recipes.online.rewards.function import load_functions
from drivetrain.recipes.online.rewards.groups import Rollout, RolloutGroup


class Rewards:
    """A run's reward functions and reward models, with their weights.

    Only the first rank loads the functions. It calls each with the whole batch, so that one with state, or with chance,
    does not notice the layout.
    """

    def __init__(self, settings: RewardConfig, data: Iterable[Example], mesh: Mesh, dtype: torch.dtype) -> None:
        """The data, all of it prompts, is gone through several times and not kept."""
        self.world = mesh.world
        self.functions = load_functions(settings.function, cast(Iterable[Prompt], data)) if mesh.is_rank0 else []
        self.models = [RewardModel(name, settings.label, mesh, dtype) for name in settings.model]
        names = [*(function_name(function).rpartition(":")[2] for function in settings.function), *settings.model]
        self.names = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
        self.weights = settings.weights or (1.0,) * len(names)

    @phase("the rewards")
    def score(self, groups: list[RolloutGroup], state: Any) -> dict[str, float]:
        """Gives each rollout its reward, and returns what the functions logged. `state` is their `trainer_state`."""
        rollouts = [rollout for group in groups for rollout in group]
        columns, logged = self._call_functions(rollouts, state)
        columns += [model(rollouts) for model in self.models]
        for rollout, parts in zip(rollouts, zip(*columns, strict=True), strict=True):
            rollout.parts = dict(zip(self.names, parts, strict=True))
            terms = [weight * part for weight, part in zip(self.weights, parts, strict=True) if part is not None]
            rollout.reward = math.fsum(terms) if terms else None
        return logged

    def _call_functions(self, rollouts: list[Rollout], state: Any) -> tuple[list[list[float | None]], dict[str, float]]:
        """Each function's scores, and what they logged. All ranks get these, or the first rank's error."""
        try:
            columns = [function(rollouts, state) for function in self.functions]
        except SaveAndAbort as error:
            self.world.broadcast_object(str(error))
            raise
        logged = {name: value for function in self.functions for name, value in function.metrics.items()}
        result: Any = self.world.broadcast_object((columns, logged))
        if isinstance(result, str):
            raise SaveAndAbort(result)
        return result
