"""Low-rank adapters. Each part of a fused matrix, and each expert, has its own, as if it stood alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.config.lora import LoraConfig
from drivetrain.model.decoder import Decoder
from drivetrain.model.layers import Linear
from drivetrain.seeds import derive_seed, random_bits

TOKEN_ROWS = ".token_rows.weight"


class LoraAdapter(nn.Module):
    def __init__(self, matrix: Linear, parts: list[str], settings: LoraConfig, name: str, device: torch.device) -> None:
        super().__init__()
        assert settings.rank
        self.rank, self.scale, self.dropout, self.enabled = settings.rank, settings.scale, settings.dropout, True
        self.lora_A = Linear(len(matrix.in_range), dict.fromkeys(parts, self.rank))
        self.lora_B = Linear(self.rank, {part: len(matrix.out_ranges[part]) for part in parts})
        for factor in (self.lora_A, self.lora_B):
            factor.experts = matrix.experts
            factor.allocate()
        # Not a buffer: it is neither sharded nor saved.
        bits = random_bits(derive_seed("dropout", name), np.arange(len(matrix.in_range)))
        self.column_keys = torch.from_numpy(bits.astype(np.int32) | 1).to(device)

    def forward(
        self,
        x: Tensor,
        out: Tensor,
        dropout_seeds: Tensor | None,
        rows: dict[str, range],
        matmul: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Adds its term to the output of a matrix with these rows. Experts bring their own `matmul`."""
        if not self.enabled:
            return out
        scale = self.scale
        if dropout_seeds is not None:
            x, scale = x.masked_fill(self.dropped(dropout_seeds), 0), scale / (1 - self.dropout)
        if matmul:
            return out.add(matmul(matmul(x, self.lora_A.weight), self._blocks(rows)), alpha=scale)
        return out.addmm(F.linear(x, self.lora_A.weight), self._blocks(rows).T, alpha=scale)

    def dropped(self, dropout_seeds: Tensor) -> Tensor:
        """[tokens, columns]. The product of two random odd numbers, wrapping around, is evenly spread."""
        columns = self.column_keys[self.lora_A.in_range.start : self.lora_A.in_range.stop]
        return dropout_seeds.unsqueeze(1) * columns < int(2**32 * self.dropout) - 2**31

    def _blocks(self, rows: dict[str, range]) -> Tensor:
        """The parts' second factors along a diagonal, so that one matmul serves them all."""
        weight, width = self.lora_B.weight, self.rank * len(self.lora_B.out_ranges)
        if len(rows) == 1:
            return weight
        blocks, start = [], 0
        own = dict(
            zip(self.lora_B.out_ranges, weight.split(list(map(len, self.lora_B.out_ranges.values())), -2), strict=True)
        )
        for part, side in rows.items():
            if part in own:
                blocks.append(F.pad(own[part], (start, width - start - self.rank)))
                start += self.rank
            else:
                blocks.append(weight.new_zeros(*weight.shape[:-2], len(side), width))
        return torch.cat(blocks, -2)


class ReplicatedWeight(nn.Module):
    """A matrix that every rank of a tensor group holds whole, under its canonical name."""

    def __init__(self, name: str, rows: int, columns: int) -> None:
        super().__init__()
        self.name, self.weight = name, nn.Parameter(torch.empty(rows, columns))


class VocabAdapter(nn.Module):
    """What is added to the embedding or the head: a row for each of some tokens, and for the head a low-rank term."""

    def __init__(self, ids: tuple[int, ...], token_rows: ReplicatedWeight | None, device: torch.device) -> None:
        super().__init__()
        self.enabled, self.token_rows, self.scale = True, token_rows, 0.0
        self.ids = torch.tensor(ids, dtype=torch.int64, device=device)  # not a buffer: it is neither sharded nor saved
        self.lora_A: ReplicatedWeight | None = None
        self.lora_B: ReplicatedWeight | None = None

    def embedded(self, x: Tensor, tokens: Tensor) -> Tensor:
        if not (self.enabled and self.token_rows):
            return x
        return x.addmm((tokens.unsqueeze(1) == self.ids).to(x.dtype), self.token_rows.weight)

    def added_to(self, weight: Tensor, held: range) -> Tensor:
        """`weight` has the rows of the `held` ids."""
        if self.enabled and self.token_rows:
            rows = (self.ids - held.start).clamp(0, len(held) - 1)
            weight = weight.index_add(0, rows, self.token_rows.weight * (rows + held.start == self.ids).unsqueeze(1))
        if self.enabled and self.lora_A and self.lora_B:
            weight = weight.addmm(self.lora_B.weight[held.start : held.stop], self.lora_A.weight, alpha=self.scale)
        return weight


def add_adapters(model: Decoder, settings: LoraConfig | None, device: torch.device) -> None:
    """`device` is where the model will run."""
    if not (settings and settings.rank):
        return
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear):
            parts = [part for part in module.out_ranges if (part or name.rpartition(".")[2]) in settings.targets]
            module.adapter = LoraAdapter(module, parts, settings, name, device) if parts else None

    spec, ids = model.spec, model.spec.trained_ids
    rows = ReplicatedWeight("model.embed_tokens.token_rows.weight", len(ids), spec.hidden_size) if ids else None
    if model.has_embedding and rows:
        model.embed_tokens.adapter = VocabAdapter(ids, rows, device)
    if model.is_last_stage and (rows or "lm_head" in settings.targets):
        rows = (
            ReplicatedWeight("lm_head.token_rows.weight", len(ids), spec.hidden_size)
            if rows and not spec.tied_embeddings
            else rows
        )
        model.lm_head.adapter = head = VocabAdapter(ids, rows, device)
        if "lm_head" in settings.targets:
            head.lora_A = ReplicatedWeight("lm_head.lora_A.weight", settings.rank, spec.hidden_size)
            head.lora_B, head.scale = (
                ReplicatedWeight("lm_head.lora_B.weight", spec.vocab_size, settings.rank),
                settings.scale,
            )


def is_adapter(name: str) -> bool:
    """Of a parameter's name, or a canonical one."""
    return name.endswith((".lora_A.weight", ".lora_B.weight", TOKEN_ROWS))


@contextmanager
def without_adapters(models: Iterable[nn.Module]) -> Iterator[None]:
    adapters = [
        module for model in models for module in model.modules() if isinstance(module, LoraAdapter | VocabAdapter)
    ]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
