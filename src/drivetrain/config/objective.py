"""Terms that a recipe can add to its loss."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from drivetrain.config.base import ConfigSection, LocalPath, Name
from drivetrain.config.model import PRESET


class MoeLossConfig(ConfigSection):
    """The `moe` section: the routers' auxiliary losses, and their expert biases."""

    balance: NonNegativeFloat = 0.0
    """The weight of the load-balancing loss. 0.01 is usual."""
    balance_over: Literal["example", "step"] = "example"
    """Evens out each example's own tokens, or a whole step's by the experts' counts in the step before."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the routers' z-loss. 0.001 is usual."""
    bias_rate: NonNegativeFloat | None = None
    """For a router with an expert bias, as DeepSeek-V3's: how far each step moves that to even out the load. By default
    0.001 in `pretrain` without LoRA, and otherwise 0."""

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.balance_over == "step" and not self.balance:
            raise ValueError("set moe.balance too; without it nothing is balanced")
        return self


class TeacherConfig(ConfigSection):
    """What every `distill` section has."""

    teacher: Name | None = None
    """A model with the same vocabulary, whose predictions are learned."""

    @model_validator(mode="after")
    def _can_teach(self) -> Self:
        if self.teacher and self.teacher.startswith(PRESET):
            raise ValueError(f"{self.teacher} has random weights, and nothing to teach")
        return self


class DistillConfig(TeacherConfig):
    """The `distill` section: a teacher, and how its predictions are learned."""

    enabled_by = "wanted", "set distill.teacher or distill.cache too"

    cache: LocalPath | None = None
    """The folder that `drivetrain teach` writes the teacher's predictions to. A run then reads them from there, and
    needs no `teacher`. One that is given is only compared with the cache's."""
    top_k: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many of the teacher's likeliest tokens count on their own; by default 32, or all that the cache has."""
    alpha: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The weight of the divergence from the teacher. The data's own cross-entropy gets the rest."""

    @property
    def wanted(self) -> bool:
        return bool(self.teacher or self.cache)


class MtpConfig(ConfigSection):
    """The `mtp` section: multi-token prediction."""

    enabled_by = "depth", "set mtp.depth too; without it there is no multi-token prediction"

    depth: Annotated[int, Field(ge=0, le=64)] = 0
    """Extra layers for multi-token prediction. Each predicts one token further ahead."""
    weight: NonNegativeFloat = 0.1
    """The weight of their mean loss."""
