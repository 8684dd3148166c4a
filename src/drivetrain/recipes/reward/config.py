"""The config of `reward`."""

from typing import Self

from pydantic import NonNegativeFloat, model_validator

from drivetrain.config.base import ConfigSection
from drivetrain.config.model import ClassifierConfig
from drivetrain.config.recipe import RecipeConfig


class RewardPreferenceConfig(ConfigSection):
    """The `preference` section of `reward`."""

    margin: NonNegativeFloat = 0.0
    """The lead that the chosen reply's score should have, for rows without a `margin` of their own."""
    center_rewards: NonNegativeFloat = 0.0
    """The weight of a term that keeps each pair's scores around 0. 0.01 is usual."""


class RewardModelConfig(RecipeConfig):
    """The config of `reward`."""

    recipe = "reward"

    model: ClassifierConfig
    preference: RewardPreferenceConfig = RewardPreferenceConfig()

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if self.data.train_on != "assistant":
            raise ValueError("data.train_on has no meaning for reward, which scores each whole conversation")
        if "lm_head" in self.lora.targets:
            raise ValueError(
                "lora.targets names lm_head, but a reward model has a score head, which is trained in full"
            )
        return self
