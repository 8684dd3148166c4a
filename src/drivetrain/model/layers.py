"""The modules that hold weights. They are created empty; loading or initialising fills them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels import elementwise


class Linear(nn.Module):
    """One matrix, or several that read the same input and are stacked to run as one."""

    def __init__(self, inputs: int, outputs: int | dict[str, int], bias: bool = False, experts: int = 0) -> None:
        """A fused matrix names its parts, with their rows. With `experts`, there is one such matrix for each."""
        super().__init__()
        parts = outputs if isinstance(outputs, dict) else {"": outputs}
        self.out_ranges = {part: range(rows) for part, rows in parts.items()}
        self.in_range, self.experts, self.biased = range(inputs), range(experts), bias
        self.adapter: Any = None
        self.linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear  # FP8 replaces it
        self.allocate()

    def allocate(self) -> None:
        """Makes parameters for the `rows`, `columns` and `experts` of the whole matrix that this module holds."""
        size = sum(map(len, self.out_ranges.values())), len(self.in_range)
        self.weight = nn.Parameter(torch.empty((len(self.experts), *size) if self.experts else size))
        # Products over a share of the columns get added up, and only one of them may bring the bias.
        self.bias = nn.Parameter(torch.empty(size[0])) if self.biased and self.in_range.start == 0 else None

    def keep_outputs(self, rows: dict[str, range]) -> None:
        self.out_ranges = {part: rows[part] for part in self.out_ranges}
        self.allocate()
        if self.adapter:
            self.adapter.lora_B.keep_outputs(rows)

    def keep_inputs(self, columns: range) -> None:
        self.in_range = columns
        self.allocate()
        if self.adapter:
            self.adapter.lora_A.keep_inputs(columns)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        """`dropout_seeds` has a number for each token, from which an adapter's dropout follows."""
        out = self.product(x)
        return out if self.adapter is None else self.adapter(x, out, dropout_seeds, self.out_ranges)

    def product(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight, self.bias)


class VocabMatrix(nn.Module):
    """A row for each of a range of token ids."""

    def __init__(self, width: int, ids: range) -> None:
        super().__init__()
        self.ids = ids
        self.weight = nn.Parameter(torch.empty(len(ids), width))
        self.adapter: Any = None


class Embedding(VocabMatrix):
    def __init__(self, width: int, ids: range, padding_id: int | None) -> None:
        super().__init__(width, ids)
        self.padding_row = ids.index(padding_id) if padding_id is not None and padding_id in ids else None

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.weight, self.padding_row)
        return x if self.adapter is None else self.adapter.embedded(x, tokens + self.ids.start)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.rms_norm(x, self.weight, self.eps)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = Linear(width, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        return self.down_proj(elementwise.swiglu(self.gate_up_proj(x, dropout_seeds)), dropout_seeds)
