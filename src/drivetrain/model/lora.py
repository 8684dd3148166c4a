"""Low-rank adapters. Each part of a fused matrix, and each expert, has its own, as if it stood alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.config.lora import Lora
from drivetrain.model.layers import Linear
from drivetrain.seeds import derive_seed, random_bits


class Adapter(nn.Module):
    def __init__(self, matrix: Linear, parts: list[str], settings: Lora, name: str, device: torch.device) -> None:
        super().__init__()
        assert settings.rank
        self.rank, self.scale, self.dropout, self.enabled = settings.rank, settings.scale, settings.dropout, True
        self.lora_A = Linear(len(matrix.columns), dict.fromkeys(parts, self.rank))
        self.lora_B = Linear(self.rank, {part: len(matrix.rows[part]) for part in parts})
        for factor in (self.lora_A, self.lora_B):
            factor.experts = matrix.experts
            factor.allocate()
        # Not a buffer: it is neither sharded nor saved.
        bits = random_bits(derive_seed("dropout", name), np.arange(len(matrix.columns)))
        self.column_keys = torch.from_numpy(bits.astype(np.int32) | 1).to(device)

    def forward(
        self,
        x: Tensor,
        out: Tensor,
        keys: Tensor | None,
        rows: dict[str, range],
        matmul: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Adds its term to the output of a matrix with these rows. Experts bring their own `matmul`."""
        if not self.enabled:
            return out
        scale = self.scale
        if keys is not None:
            x, scale = x.masked_fill(self.dropped(keys), 0), scale / (1 - self.dropout)
        if matmul:
            return out.add(matmul(matmul(x, self.lora_A.weight), self._blocks(rows)), alpha=scale)
        return out.addmm(F.linear(x, self.lora_A.weight), self._blocks(rows).T, alpha=scale)

    def dropped(self, keys: Tensor) -> Tensor:
        """[tokens, columns]. The product of two random odd numbers, wrapping around, is evenly spread."""
        columns = self.column_keys[self.lora_A.columns.start : self.lora_A.columns.stop]
        return keys.unsqueeze(1) * columns < int(2**32 * self.dropout) - 2**31

    def _blocks(self, rows: dict[str, range]) -> Tensor:
        """The parts' second factors along a diagonal, so that one matmul serves them all."""
        weight, width = self.lora_B.weight, self.rank * len(self.lora_B.rows)
        if len(rows) == 1:
            return weight
        blocks, start = [], 0
        own = dict(zip(self.lora_B.rows, weight.split(list(map(len, self.lora_B.rows.values())), -2), strict=True))
        for part, side in rows.items():
            if part in own:
                blocks.append(F.pad(own[part], (start, width - start - self.rank)))
                start += self.rank
            else:
                blocks.append(weight.new_zeros(*weight.shape[:-2], len(side), width))
        return torch.cat(blocks, -2)


def add_adapters(model: nn.Module, settings: Lora | None, device: torch.device) -> None:
    """`device` is where the model will run."""
    if not (settings and settings.rank):
        return
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear):
            parts = [part for part in module.rows if (part or name.rpartition(".")[2]) in settings.targets]
            module.adapter = Adapter(module, parts, settings, name, device) if parts else None


def is_adapter(name: str) -> bool:
    """Of a parameter's name, or a canonical one."""
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


@contextmanager
def without_adapters(models: Iterable[nn.Module]) -> Iterator[None]:
    adapters = [module for model in models for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
