"""The settings of low-rank adapters."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, field_validator

from drivetrain.config.base import ConfigSection, Name, OneOrMore

IN_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
"""Our decoder's matrices. All of them together stand for every linear layer in the blocks of any model."""
MATRICES = (*IN_LAYERS, "lm_head")
RATE_FACTOR = 10
"""The default learning rate with adapters, as a multiple of that without."""
TOKEN_RATE_FACTOR = 50
"""The rate of a token's own rows, as a multiple of the adapters'. At theirs, a new end token is hardly learned."""


class LoraConfig(ConfigSection):
    """The `lora` section: which matrices get adapters, and of what size."""

    enabled_by = "rank", "set lora.rank too; without it all the weights are trained"

    rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Freezes the model, and trains adapters of this rank. By default all the weights are trained."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`; by default that is 2."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of an adapter's inputs that is dropped in training."""
    targets: Annotated[tuple[Name, ...], OneOrMore, Field(min_length=1)] = IN_LAYERS
    """The matrices that get adapters, in every layer and expert; by default all but `lm_head`. A model that
    transformers runs has names of its own, such as `qkv_proj`, and by default all its layers' matrices get one."""

    @field_validator("targets", mode="before")
    @classmethod
    def _peft_s_word(cls, targets: Any) -> Any:
        return IN_LAYERS if targets == "all-linear" else targets

    @field_validator("targets")
    @classmethod
    def _in_order(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        return (*(name for name in MATRICES if name in targets), *sorted(set(targets) - set(MATRICES)))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0
