"""Rollouts on `sampling.workers` and `reward.workers`: what those ranks do for the policy's."""

from typing import Any, cast

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.prompt import Prompt
from drivetrain.engine.engine import Engine
from drivetrain.engine.weight_transfer import Holdings, WeightTransfer, holdings
from drivetrain.parallel.roles import Pending, RemoteRole
from drivetrain.rollouts.generator import RolloutGenerator
from drivetrain.rollouts.groups import RolloutBatch
from drivetrain.training.roles import RoleRun


class RewardWorker:
    """A rank of a role that scores rollouts."""

    def __init__(self, run: RoleRun, settings: SamplingConfig) -> None:
        data, apart = cast(Any, run.data), run.config.separate_roles
        self.generator = RolloutGenerator(data.task, settings, data.typical, run.mesh, run.compute, run.frozen, apart)

    def score(self, batch: RolloutBatch, state: Any) -> RolloutBatch:
        return self.generator.with_models(self.generator.with_functions(batch, state))


class SamplingWorker(RewardWorker):
    """A rank of `sampling.workers`, with its part of a copy of the policy."""

    def __init__(self, run: RoleRun, settings: SamplingConfig) -> None:
        super().__init__(run, settings)
        self.engine = run.frozen(run.source, run.config.lora if run.config.lora.rank else None)

    def connect(self, senders: Holdings) -> Holdings:
        """Prepares to take the weights that the policy's ranks hold, and returns what its own ranks do."""
        receivers = holdings(self.engine)
        self._transfer = WeightTransfer(self.engine, senders, receivers)
        return receivers

    def receive_weights(self) -> None:
        self._transfer.run()

    def sample(self, prompts: list[Prompt], seeds: list[int], state: Any) -> RolloutBatch:
        return self.generator.sample(self.engine, prompts, seeds, state)


class RemoteSampler:
    """`sampling.workers`, as the policy's ranks see them."""

    def __init__(self, role: RemoteRole, settings: SamplingConfig) -> None:
        self.role = role
        self._transfer: WeightTransfer | None = None
        self._updates: int | None = None  # those that the samplers' weights have had
        role.open(SamplingWorker, settings)

    def sample(self, policy: Engine, prompts: list[Prompt], seeds: list[int], state: Any) -> Pending[RolloutBatch]:
        """Starts `RolloutGenerator.sample` with the policy's weights as they are now."""
        self.send_weights(policy)
        return self.role.call(SamplingWorker.sample, prompts, seeds, state)

    def send_weights(self, policy: Engine) -> None:
        """Gives the samplers the policy's weights, unless they have them. That waits for their earlier calls."""
        if not self._transfer:
            senders = holdings(policy)
            self._transfer = WeightTransfer(policy, senders, self.role.call(SamplingWorker.connect, senders).result())
        if policy.updates != self._updates:
            self.role.call(SamplingWorker.receive_weights)
            self._transfer.run()
            self._updates = policy.updates
