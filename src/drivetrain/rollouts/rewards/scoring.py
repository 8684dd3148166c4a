"""The weighted sum of a task's rewards, which every rank ends up with."""

import math
from collections.abc import Iterable
from typing import Any

from drivetrain.activity import phase
from drivetrain.config.rollouts import function_name
from drivetrain.data.prompt import Prompt
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.errors import SaveAndAbort
from drivetrain.parallel.mesh import Mesh
from drivetrain.rollouts.groups import Rollout, RolloutGroup
from drivetrain.rollouts.rewards.classifier import LoadFrozen, RewardModel
from drivetrain.rollouts.rewards.function import RewardFunction, environment_scores
from drivetrain.rollouts.task import Task
from drivetrain.rollouts.tools.episodes import Episodes

Column = list[float | None]


class Rewards:
    """A task's reward functions and reward models, with their weights. An environment's own reward has the weight 1.

    Only the first rank loads the functions. It calls each with the whole batch, so that one with state, or with chance,
    does not notice the layout.
    """

    def __init__(
        self, task: Task, prompts: Iterable[Prompt], mesh: Mesh, compute: ComputeSettings, load: LoadFrozen
    ) -> None:
        settings, self.world, has_environments = task.reward, mesh.world, bool(task.episodes.environment)
        own = settings.function if mesh.is_rank0 else ()
        self.functions = [RewardFunction(each, prompts, task.run_file, has_environments) for each in own]
        self.models = [RewardModel(name, settings.label, mesh, compute.dtype, load) for name in settings.model]
        names = [*(function_name(function).rpartition(":")[2] for function in settings.function), *settings.model]
        self.names = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
        self.weights = settings.weights or (1.0,) * len(names)

    @phase("the rewards")
    def score(self, groups: list[RolloutGroup], state: Any, episodes: Episodes | None = None) -> dict[str, float]:
        """Gives each rollout its reward, and returns what the functions logged. `state` is their `trainer_state`."""
        rollouts = [rollout for group in groups for rollout in group]
        columns, own, logged = self._call_functions(rollouts, state, episodes)
        columns += [model(rollouts) for model in self.models]
        named = dict(zip(self.names, zip(self.weights, columns, strict=True), strict=True))
        named |= {"get_reward()": (1.0, own)} if own else {}
        for at, rollout in enumerate(rollouts):
            rollout.parts = {name: column[at] for name, (_, column) in named.items()}
            terms = [weight * part for weight, column in named.values() if (part := column[at]) is not None]
            rollout.reward = math.fsum(terms) if terms else None
        return logged

    def _call_functions(
        self, rollouts: list[Rollout], state: Any, episodes: Episodes | None
    ) -> tuple[list[Column], Column | None, dict[str, float]]:
        """The functions' scores, the environments', and what was logged. All ranks get these, or the first's error."""
        try:
            columns = [function(rollouts, state) for function in self.functions]
            returned = episodes.rewards() if episodes else None
            own = returned and environment_scores(returned, rollouts)
        except SaveAndAbort as error:
            self.world.broadcast_object(str(error))
            raise
        logged = {name: value for function in self.functions for name, value in function.metrics.items()}
        result: Any = self.world.broadcast_object((columns, own, logged))
        if isinstance(result, str):
            raise SaveAndAbort(result)
        return result
