"""The config of `kto`."""

from typing import Literal, Self

from pydantic import PositiveFloat, model_validator

from drivetrain.config.base import ConfigSection
from drivetrain.config.recipe import ReferenceRecipeConfig, RewardEvalRecipeConfig


class KtoPreferenceConfig(ConfigSection):
    """The `preference` section of `kto`."""

    loss: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`apo_zero_unpaired` fixes the reference point at 0, which saves two forward passes."""
    beta: PositiveFloat = 0.1
    """How tightly the policy is held to the reference."""
    desirable_weight: PositiveFloat = 1.0
    """The weight of a good reply's loss."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of a bad reply's loss."""


class KtoConfig(ReferenceRecipeConfig, RewardEvalRecipeConfig):
    """The config of `kto`."""

    recipe = "kto"

    preference: KtoPreferenceConfig = KtoPreferenceConfig()

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for kto, whose labels are about the replies')
        if self.preference.loss == "kto" and self.train.batch_size < 2:
            raise ValueError(
                "train.batch_size must be at least 2, since kto also scores each prompt with another's reply"
            )
        return self
