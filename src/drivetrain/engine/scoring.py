"""References, and their scores as columns of a step's examples. They stay on the ranks that train on those examples."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.step_batch import StepBatch
from drivetrain.engine.engine import Engine


class Reference(Protocol):
    """All that is needed of a reference, which may run in other processes."""

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]: ...


class BaseModelReference:
    """A policy as it was before its adapters, to serve as the reference without a second copy."""

    def __init__(self, policy: Engine) -> None:
        self.policy, self.mesh = policy, policy.mesh

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        with self.policy.as_base():
            return self.policy.logprobs(examples, temperature)

    def own_logprobs(self, batch: StepBatch) -> dict[int, Tensor]:
        with self.policy.as_base():
            return self.policy.own_logprobs(batch)


def own_logprobs(scorer: Reference, batch: StepBatch, policy: Engine) -> dict[int, Tensor]:
    """By index, the log-probabilities of at least this rank's examples, of a batch that the policy has `placed`.

    A scorer with another layout takes all the examples from each rank, and gives all their values.
    """
    if isinstance(scorer, Engine | BaseModelReference) and scorer.mesh is policy.mesh:
        return scorer.own_logprobs(batch)
    return dict(enumerate(scorer.logprobs(list(batch))))


def with_own_columns(batch: StepBatch, **columns: dict[int, Tensor]) -> StepBatch:
    """The batch with columns that this rank has for some of its examples, by their indices."""
    return batch.with_columns(lambda index: {name: own[index] for name, own in columns.items() if index in own})


def with_reference(examples: Sequence[Example], reference: Reference, policy: Engine) -> StepBatch:
    """The examples with the column `reference`, for the policy to train on or evaluate."""
    batch = policy.share.placed(examples)
    return with_own_columns(batch, reference=own_logprobs(reference, batch, policy))
