"""What a block needs from its token mixer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from drivetrain.model.backbone import ModelInputs
from drivetrain.model.layer_specs import MixerSpec
from drivetrain.model.layers import Linear

Rope = tuple[Tensor, Tensor]  # cosines and sines


class HeadShare(NamedTuple):
    """The heads that one tensor-parallel rank computes.

    With more ranks than key-value heads, several ranks use one. Each holds some rows of its matrices, and they exchange
    their outputs. So no weight is stored twice.
    """

    heads: range
    kv_heads: range
    kv_rows: range  # of each matrix that gives key-value heads
    sharers: range  # the ranks that use the same key-value head


def rows_of(heads: range, width: int) -> range:
    """The rows of a matrix that belong to some heads of that width."""
    return range(heads.start * width, heads.stop * width)


class Mixer(nn.Module, ABC):
    """A token mixer. A block calls it, then `mix` and then `output`, so that each side of `mix` can be compiled.

    The call itself gives the projections, which treat each token alone.
    """

    name = "self_attn"  # in its block
    spec: MixerSpec

    def __init__(self, spec: MixerSpec) -> None:
        super().__init__()
        kv_rows = range(spec.num_kv_heads * spec.head_dim)
        self.share = HeadShare(range(spec.num_heads), range(spec.num_kv_heads), kv_rows, range(1))
        self.exchange: Callable[[Tensor], Tensor] | None = None
        """Makes two whole key-value heads of this rank's part of each, which lie side by side."""

    @property
    @abstractmethod
    def output(self) -> Linear:
        """The projection back to the residual stream."""

    @abstractmethod
    def mix(self, projected: tuple[Tensor, ...], rope: Rope, batch: ModelInputs) -> Tensor:
        """The input of `output`, as [tokens, this rank's heads side by side]."""

    @abstractmethod
    def keep_heads(self, share: HeadShare) -> None:
        """Splits its matrices for tensor parallelism. Its other parameters stay whole on every rank."""

    def prepare_decoding(self) -> None:
        """Derives what decoding needs from the weights, which will not change."""
