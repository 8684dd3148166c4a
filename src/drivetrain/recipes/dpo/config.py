"""The config of `dpo`."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from drivetrain.config.model import ReferenceConfig
from drivetrain.config.recipe import ReferenceRecipeConfig, RewardEvalRecipeConfig
from drivetrain.config.sections import PreferenceConfig

_DEFAULTS = {"orpo": {"nll_weight": 1.0}, "simpo": {"margin": 0.5}}


class DpoPreferenceConfig(PreferenceConfig):
    """The `preference` section of `dpo`, which adds the losses without a reference."""

    loss: Literal["sigmoid", "ipo", "sppo", "sppo_hard", "orpo", "simpo"] = "sigmoid"  # type: ignore[assignment]
    """The pairwise loss. `sppo` reads each row's `win_rate`. `orpo` and `simpo` load no reference."""
    nll_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen replies' negative log-likelihood per token; for `orpo`, 1 by default."""
    margin: NonNegativeFloat = 0.0
    """The target margin of `simpo`, 0.5 by default. It is subtracted after `beta` is applied."""

    @model_validator(mode="before")
    @classmethod
    def _own_defaults(cls, given: Any) -> Any:
        return _DEFAULTS.get(str(given.get("loss")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _suits_the_loss(self) -> Self:
        if self.margin and self.loss != "simpo":
            raise ValueError(f"margin has no effect on {self.loss}")
        return self

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("orpo", "simpo")


class DpoConfig(ReferenceRecipeConfig, RewardEvalRecipeConfig):
    """The config of `dpo`."""

    recipe = "dpo"

    preference: DpoPreferenceConfig = DpoPreferenceConfig()

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for pairs, which share their prompt')
        if self.reference != ReferenceConfig() and not self.preference.has_reference:
            raise ValueError(f"the reference settings have no effect on {self.preference.loss}")
        return self
