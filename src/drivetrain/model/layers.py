"""The modules that hold weights. They are created empty; loading or initialising fills them."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drivetrain.kernels import elementwise
from drivetrain.model.layer_specs import MlpSpec, NormSpec
from drivetrain.model.quantized_matrix import QuantizedMatrix
from drivetrain.model.roles import Role


class Linear(nn.Module):
    """A linear layer. It may fuse several matrices that read the same input, or stack one for each expert."""

    def __init__(
        self, inputs: int, outputs: int | dict[str, int], bias: bool = False, experts: int = 0, role: Role = Role.MATRIX
    ) -> None:
        """A fused matrix names its parts, with their output sizes. With `experts`, there is one matrix for each."""
        super().__init__()
        parts = outputs if isinstance(outputs, dict) else {"": outputs}
        self.out_ranges = {part: range(size) for part, size in parts.items()}
        self.in_range, self.experts, self.biased = range(inputs), range(experts), bias
        self.roles = {"weight": role, "bias": Role.OFFSET}
        self.adapter: Any = None
        self.quantized: QuantizedMatrix | None = None  # it takes the weight's place
        self.linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear  # FP8 replaces it
        self.allocate()

    @property
    def sides(self) -> tuple[int, int]:
        """The outputs and inputs of the matrix that this rank holds, or of each expert's."""
        return sum(map(len, self.out_ranges.values())), len(self.in_range)

    def allocate(self) -> None:
        """Creates empty parameters for this module's `out_ranges`, `in_range` and `experts`."""
        size, stack = self.sides, (len(self.experts),) if self.experts else ()
        self.weight = nn.Parameter(torch.empty(*stack, *size))
        # Row-parallel outputs are summed over the ranks, so only one rank may add the bias.
        self.bias = nn.Parameter(torch.empty(*stack, size[0])) if self.biased and self.in_range.start == 0 else None

    def keep_outputs(self, out_ranges: dict[str, range]) -> None:
        """Keeps a range of each part's output features, as a column-parallel shard."""
        self.out_ranges = {part: out_ranges[part] for part in self.out_ranges}
        self.allocate()
        if self.adapter:
            self.adapter.lora_B.keep_outputs(out_ranges)

    def keep_inputs(self, in_range: range) -> None:
        """Keeps a range of the input features, as a row-parallel shard."""
        self.in_range = in_range
        self.allocate()
        if self.adapter:
            self.adapter.lora_A.keep_inputs(in_range)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        """The product, plus any adapter's. `dropout_seeds` has a seed for each token, for the adapter's dropout."""
        out = self.product(x)
        return out if self.adapter is None else self.adapter(x, out, dropout_seeds, self.out_ranges)

    def merged_weight(self) -> Tensor:
        """The matrix, with any adapter's term added."""
        weight = self.weight if self.quantized is None else self.quantized.dequantize()
        return weight if self.adapter is None else self.adapter.added_to(weight, self.out_ranges)

    def product(self, x: Tensor) -> Tensor:
        """The base matmul, without any adapter. Decoding on a CPU replaces it with a prepacked one."""
        if self.quantized is not None:
            return self.quantized(x, self.bias)
        return self.linear(x, self.weight, self.bias)


class VocabMatrix(nn.Module):
    """The base of the embedding and the LM head: a row for each of a range of token ids."""

    roles: ClassVar = {"weight": Role.TABLE}

    def __init__(self, hidden_size: int, ids: range) -> None:
        super().__init__()
        self.ids = ids
        self.weight = nn.Parameter(torch.empty(len(ids), hidden_size))
        self.adapter: Any = None


class Embedding(VocabMatrix):
    """The token embedding."""

    def __init__(self, hidden_size: int, ids: range, padding_id: int | None) -> None:
        super().__init__(hidden_size, ids)
        self.padding_row = ids.index(padding_id) if padding_id is not None and padding_id in ids else None

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.weight, self.padding_row)
        return x if self.adapter is None else self.adapter.embedded(x, tokens + self.ids.start)


class PositionEmbedding(nn.Module):
    """A learned vector for each position."""

    roles: ClassVar = {"weight": Role.TABLE}

    def __init__(self, hidden_size: int, positions: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(positions, hidden_size))

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.weight)


class RMSNorm(nn.Module):
    """Root-mean-square normalization, with a learned scale."""

    roles: ClassVar = {"weight": Role.SCALE}

    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.rms_norm(x, self.weight, self.eps)


class CenteredRMSNorm(RMSNorm):
    """RMSNorm that scales by one plus its weight. That sum needs fp32."""

    roles: ClassVar = {"weight": Role.OFFSET}

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    """Layer normalization, with a scale and a bias."""

    roles: ClassVar = {"weight": Role.SCALE, "bias": Role.OFFSET}


def make_norm(hidden_size: int, spec: NormSpec) -> RMSNorm | LayerNorm:
    if spec.kind == "layer":
        return LayerNorm(hidden_size, spec.eps)
    return (CenteredRMSNorm if spec.kind == "centered" else RMSNorm)(hidden_size, spec.eps)


def tiled(function: Callable[..., Tensor], tile: int, x: Tensor, *others: Tensor | None) -> Tensor:
    """Applies a function that treats each token alone to `tile` tokens at a time, or with 0 to all at once.

    A tile keeps only its inputs for the backward pass, which computes it again.
    """
    if not tile or len(x) <= tile:
        return function(x, *others)
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    tiles = x.split(tile)
    columns = ([None] * len(tiles) if each is None else each.split(tile) for each in others)
    return torch.cat([function(*inputs) for inputs in zip(tiles, *columns, strict=True)])


class Mlp(nn.Module):
    """An MLP. With SwiGLU, the gate and up projections are fused."""

    def __init__(self, hidden_size: int, spec: MlpSpec) -> None:
        super().__init__()
        self.activation, self.tile = spec.activation, 0
        parts = ("gate_proj", "up_proj") if spec.activation == "swiglu" else ("up_proj",)
        self.gate_up_proj = Linear(hidden_size, dict.fromkeys(parts, spec.intermediate_size), spec.bias)
        self.down_proj = Linear(spec.intermediate_size, hidden_size, spec.bias, role=Role.OUTPUT)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        return tiled(self.transform, self.tile, x, dropout_seeds)

    def transform(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The MLP on all of these tokens at once."""
        x = self.gate_up_proj(x, dropout_seeds)
        if self.activation == "swiglu":
            x = elementwise.swiglu(x)
        else:
            x = F.gelu(x) if self.activation == "gelu" else elementwise.gelu_tanh(x)
        return self.down_proj(x, dropout_seeds)
