"""What a parameter is for. Each module declares that, and initialisation, the optimizers and FP8 follow it."""

from enum import Enum, auto

from torch import nn


class Role(Enum):
    """The role of a parameter."""

    MATRIX = auto()
    OUTPUT = auto()  # a matrix whose output joins the residual stream
    GATE = auto()  # a narrow matrix that gives scores, as a router's does
    TABLE = auto()  # an embedding, or the head
    CONVOLUTION = auto()
    SCALE = auto()  # it starts at one
    OFFSET = auto()  # it starts at zero
    DECAY_RATE = auto()  # the logarithm of a recurrent state's
    EXPERT_BIAS = auto()  # it has no gradient, and follows the experts' load

    @property
    def is_hidden(self) -> bool:
        """Whether Muon and FP8 are for it."""
        return self in (Role.MATRIX, Role.OUTPUT)

    @property
    def decays(self) -> bool:
        """Whether weight decay applies to it."""
        return self.is_hidden or self in (Role.GATE, Role.TABLE, Role.CONVOLUTION)


def role_of(model: nn.Module, name: str) -> Role:
    """The role that a parameter's module declares for it, in its `roles`."""
    path, _, attribute = name.rpartition(".")
    roles: dict[str, Role] = getattr(model.get_submodule(path), "roles")  # noqa: B009 - mypy takes it for a tensor
    return roles[attribute]
