"""The config of `dpo`."""

from typing import Self

from pydantic import model_validator

from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.config.sections import PreferenceConfig


class DpoConfig(ReferenceRecipeConfig):
    """The config of `dpo`."""

    recipe = "dpo"

    preference: PreferenceConfig = PreferenceConfig()

    @model_validator(mode="after")
    def _replies_only(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for pairs, which share their prompt')
        return self
