"""The keys that give a role, such as the reference, processes of its own beside the policy's."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from drivetrain.config.base import ConfigSection
from drivetrain.config.sections import Ranks

ROLES = ("reference", "reward", "sampling")
"""The sections that can have these keys, in the order of their ranks, which follow the policy's."""


class RoleConfig(ConfigSection):
    """The part of a section that lays its role out."""

    workers: Annotated[int, Field(ge=0, le=2**16)] = 0
    """Further processes for this role alone, beside `parallel.workers`. With 0 it shares the policy's."""
    tp: Ranks = 1
    """The tensor-parallel size of those processes. What `tp` and `pp` leave of them is data-parallel."""
    pp: Ranks = 1
    """Their pipeline-parallel size."""
    ep: Ranks = 1
    """Their expert-parallel size."""

    @model_validator(mode="after")
    def _has_workers_to_lay_out(self) -> Self:
        for key in (key for key in ("tp", "pp", "ep") if getattr(self, key) > 1 and not self.workers):
            raise ValueError(f"{key} has no effect without workers, as the role then has the policy's layout")
        return self
