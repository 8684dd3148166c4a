"""The settings of `convert`."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from drivetrain.config.pretrain import PretrainModel
from drivetrain.config.sections import Name, Section

Dtype = Literal["float32", "bfloat16"]


class ConvertConfig(Section):
    """The config of `convert`."""

    model: PretrainModel
    destination: Name
    dtype: Dtype | None = None
    iteration: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if self.model.init == "random":
            raise ValueError("there is nothing to convert in a preset or in random weights")
        return self
