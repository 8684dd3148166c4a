"""The weighted sum of a run's rewards, which every rank ends up with."""

import math
from collections.abc import Iterable
from typing import Any, Protocol, cast

import torch

from drivetrain.activity import phase
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.errors import SaveAndAbort
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.online.config import RewardConfig, function_name
from drivetrain.recipes.online.rewards.classifier import RewardModel
from drivetrain.recipes.online.rewards.function import RewardFunction, load_functions
from drivetrain.recipes.online.rewards.groups import Rollout, RolloutGroup


class RewardScorer(Protocol):
    metrics: dict[str, float]
    """Those that it logged in its last call."""

    def __call__(self, rollouts: list[Rollout], state: Any) -> list[float | None]: ...


class Rewards:
    def __init__(self, settings: RewardConfig, data: Iterable[Example], mesh: Mesh, dtype: torch.dtype) -> None:
        """The data, all of it prompts, is gone through several times and not kept."""
        prompts = cast(Iterable[Prompt], data)
        loaded = load_functions(settings.function, prompts) if mesh.is_rank0 else [None] * len(settings.function)
        functions = [_OnFirstRank(function, mesh) for function in loaded]
        self.scorers: list[RewardScorer] = [
            *functions,
            *(RewardModel(m, settings.label, mesh, dtype) for m in settings.model),
        ]
        self.weights = settings.weights or (1.0,) * len(self.scorers)
        names = [*(function_name(function).rpartition(":")[2] for function in settings.function), *settings.model]
        self.names = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]

    @phase("the rewards")
    def score(self, groups: list[RolloutGroup], state: Any) -> dict[str, float]:
        """Gives each rollout its reward, and returns what the functions logged. `state` is their `trainer_state`."""
        rollouts = [rollout for group in groups for rollout in group]
        columns = [scorer(rollouts, state) for scorer in self.scorers]
        for rollout, parts in zip(rollouts, zip(*columns, strict=True), strict=True):
            rollout.parts = dict(zip(self.names, parts, strict=True))
            terms = [weight * part for weight, part in zip(self.weights, parts, strict=True) if part is not None]
            rollout.reward = math.fsum(terms) if terms else None
        return {name: value for scorer in self.scorers for name, value in scorer.metrics.items()}


class _OnFirstRank:
    """One call with the whole batch, so that a function with state, or with chance, does not notice the layout."""

    def __init__(self, function: RewardFunction | None, mesh: Mesh) -> None:
        self.function, self.world, self.metrics = function, mesh.world, dict[str, float]()

    def __call__(self, rollouts: list[Rollout], state: Any) -> list[float | None]:
        result: Any = None
        try:
            if self.function:
                result = self.function(rollouts, state), self.function.metrics
        except SaveAndAbort as error:
            self.world.broadcast_object(str(error))
            raise
        if isinstance(result := self.world.broadcast_object(result), str):
            raise SaveAndAbort(result)
        scores, self.metrics = result
        return scores
