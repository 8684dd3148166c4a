"""The interface between the engine and a model: a packed batch goes in, and hidden states come out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from drivetrain.data.packing import PackingLayout
from drivetrain.model.attention import AttentionFn
from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.recurrence import RecurrenceFn
from drivetrain.model.router import Routing
from drivetrain.model.spec import ModelSpec

# The inputs and outputs are named tuples, and not dataclasses, so that FSDP finds the tensors in them.


class MtpInputs(NamedTuple):
    """The inputs of one depth of multi-token prediction."""

    tokens: Tensor  # [tokens]: the token that many places after each
    target_indices: Tensor


class ImageFeatures:
    """The tower's output for some of a batch's tokens.

    It is no tuple, or FSDP would take it for the root's input, and reduce the embedding's gradient before it is there.
    """

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        self.indices = indices  # [placeholders], ascending
        self.values = values  # [placeholders, 1 + deepstack, hidden_size]


class ModelInputs(NamedTuple):
    """A packed batch, or this rank's part of one."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [tokens, 3] for M-RoPE
    attend: AttentionFn
    target_indices: Tensor | None = None  # the tokens whose final states are wanted; by default all
    hidden: Tensor | None = None  # the previous pipeline stage's output
    dropout_seeds: Tensor | None = None  # [tokens]; without them there is no dropout
    mtp: Sequence[MtpInputs] = ()
    output_routing: bool = False
    images: ImageFeatures | None = None
    layout: PackingLayout | None = None  # decoding has none
    recur: RecurrenceFn | None = None  # for DeltaNet layers
    is_step: bool = False  # whether each token goes on from a cache of its own
    context_size: int = 1  # how many context ranks have a part of the batch


class ModelOutputs(NamedTuple):
    """The hidden states and routing of one pipeline stage."""

    hidden: Tensor  # [targets, hidden_size] from the last stage, and [tokens, hidden_size] from the others
    mtp_hidden: list[Tensor]  # likewise, for each depth of multi-token prediction
    routing: dict[int, Routing]  # by layer, for all the tokens of a tensor group


class Backbone(Protocol):
    """A language model without its head, or one pipeline stage of it. The engine applies the head and the loss."""

    spec: ModelSpec
    """Its sizes, from which the cost of a batch follows, and whether it packs and shares prefixes."""
    is_first_stage: bool
    is_last_stage: bool
    lm_head: LMHead
    """Only the last stage has it."""
    score: ScoreHead
    """A classifier's last stage has this instead."""

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer blocks, which are the units of FSDP and of recomputation."""

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        """Puts these parameters in the place of its own, by name."""

    def __call__(self, batch: ModelInputs) -> ModelOutputs: ...
