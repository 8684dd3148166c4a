"""Low-rank adapters. Each part of a fused matrix, and each expert, has its own, as if it stood alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.config.lora import IN_LAYERS, LoraConfig
from drivetrain.errors import InputError
from drivetrain.model.decoder import Decoder
from drivetrain.model.dropout import dropped, feature_seeds
from drivetrain.model.families import FAMILIES
from drivetrain.model.layers import Linear
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec

TOKEN_ROWS = ".token_rows.weight"

Matmul = Callable[[Tensor, Tensor], Tensor] | None


class LoraAdapter(nn.Module):
    """The LoRA factors of one `Linear`, for those of its fused parts that are targets."""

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
        self.feature_seeds = feature_seeds(name, np.arange(len(matrix.in_range))).to(device)

    def forward(
        self, x: Tensor, out: Tensor, dropout_seeds: Tensor | None, out_ranges: dict[str, range], matmul: Matmul = None
    ) -> Tensor:
        """Adds the low-rank term to `out`, the base matrix's output. Experts bring their grouped `matmul`."""
        if not self.enabled:
            return out
        scale = self.scale
        if dropout_seeds is not None and self.dropout:
            x, scale = x.masked_fill(self.dropped(dropout_seeds), 0), scale / (1 - self.dropout)
        if matmul:
            return out.add(matmul(matmul(x, self.lora_A.weight), self._block_diagonal(out_ranges)), alpha=scale)
        return out.addmm(F.linear(x, self.lora_A.weight), self._block_diagonal(out_ranges).T, alpha=scale)

    def dropped(self, dropout_seeds: Tensor) -> Tensor:
        """The dropout mask, [tokens, in_features]."""
        columns = self.feature_seeds[self.lora_A.in_range.start : self.lora_A.in_range.stop]
        return dropped(dropout_seeds, columns, self.dropout)

    def added_to(self, weight: Tensor, out_ranges: dict[str, range]) -> Tensor:
        """The base matrix with this adapter merged in."""
        return weight.addmm(self._block_diagonal(out_ranges), self.lora_A.weight, alpha=self.scale)

    def _block_diagonal(self, out_ranges: dict[str, range]) -> Tensor:
        """The parts' B factors as a block-diagonal matrix, so that one matmul serves them all."""
        weight, total_rank = self.lora_B.weight, self.rank * len(self.lora_B.out_ranges)
        if len(out_ranges) == 1:
            return weight
        blocks, start = [], 0
        sizes = [len(side) for side in self.lora_B.out_ranges.values()]
        own = dict(zip(self.lora_B.out_ranges, weight.split(sizes, -2), strict=True))
        for part, side in out_ranges.items():
            if part in own:
                blocks.append(F.pad(own[part], (start, total_rank - start - self.rank)))
                start += self.rank
            else:
                blocks.append(weight.new_zeros(*weight.shape[:-2], len(side), total_rank))
        return torch.cat(blocks, -2)


class ReplicatedWeight(nn.Module):
    """A matrix that every rank of a tensor group holds whole, under its canonical name."""

    def __init__(self, name: str, rows: int, columns: int, role: Role = Role.MATRIX) -> None:
        super().__init__()
        self.name, self.weight = name, nn.Parameter(torch.empty(rows, columns))
        self.roles = {"weight": role}


class VocabAdapter(nn.Module):
    """What is added to the embedding or the head: a row for each of some tokens, and for the head a low-rank term."""

    def __init__(self, ids: tuple[int, ...], token_rows: ReplicatedWeight | None, device: torch.device) -> None:
        super().__init__()
        self.enabled, self.token_rows, self.scale = True, token_rows, 0.0
        self.ids = torch.tensor(ids, dtype=torch.int64, device=device)  # not a buffer: it is neither sharded nor saved
        self.lora_A: ReplicatedWeight | None = None
        self.lora_B: ReplicatedWeight | None = None

    def embedded(self, x: Tensor, tokens: Tensor) -> Tensor:
        """The embeddings `x`, with the trained rows added for their tokens."""
        if not (self.enabled and self.token_rows):
            return x
        return x.addmm((tokens.unsqueeze(1) == self.ids).to(x.dtype), self.token_rows.weight)

    def added_to(self, weight: Tensor, held: range) -> Tensor:
        """The head's weight with this adapter merged in. `weight` is the vocabulary shard of the `held` ids."""
        if self.enabled and self.token_rows:
            rows = (self.ids - held.start).clamp(0, len(held) - 1)
            weight = weight.index_add(0, rows, self.token_rows.weight * (rows + held.start == self.ids).unsqueeze(1))
        if self.enabled and self.lora_A and self.lora_B:
            weight = weight.addmm(self.lora_B.weight[held.start : held.stop], self.lora_A.weight, alpha=self.scale)
        return weight


def add_adapters(model: Decoder, settings: LoraConfig | None, device: torch.device) -> None:
    """Attaches LoRA adapters to the targeted matrices. `device` is where the model will run."""
    if not (settings and settings.rank):
        return
    targets = adapted_matrices(model.spec, settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear):
            parts = [part for part in module.out_ranges if (part or name.rpartition(".")[2]) in targets]
            module.adapter = LoraAdapter(module, parts, settings, name, device) if parts else None

    embedding, head = vocab_adapters(model.spec, settings, (model.spec.hidden_size,) * 2, device)
    if model.has_embedding:
        model.embed_tokens.adapter = embedding
    if model.is_last_stage and head:
        model.lm_head.adapter = head


def adapted_matrices(spec: ModelSpec, settings: LoraConfig) -> set[str]:
    """The last names of the layers' matrices that get adapters. A target may be spelled as in the model's files."""
    names: dict[str, set[str]] = {}
    for layer in spec.layer_counts:
        for path in layer.matrices(spec.hidden_size) | layer.expert_matrices(spec.hidden_size):
            stored = FAMILIES[spec.family].stored_name(f"model.layers.0.{path}.weight").removesuffix(".weight")
            for spelling in (path, stored):
                names.setdefault(spelling.rpartition(".")[2], set()).add(path.rpartition(".")[2])
    wanted = set(settings.targets) - {"lm_head"}
    if wanted >= set(IN_LAYERS):
        wanted = wanted.difference(IN_LAYERS).union(names)
    if unknown := sorted(wanted - names.keys()):
        raise InputError(f"lora.targets names {unknown[0]}, but this model has {', '.join(names)}, lm_head")
    return {name for target in wanted for name in names[target]}


def vocab_adapters(
    spec: ModelSpec, settings: LoraConfig, widths: tuple[int, int], device: torch.device
) -> tuple[VocabAdapter | None, VocabAdapter | None]:
    """The adapters that the embedding and the head need, given the widths of those two."""
    assert settings.rank
    ids, embedding, head = spec.trained_ids, None, None
    token_rows = (
        ReplicatedWeight("model.embed_tokens.token_rows.weight", len(ids), widths[0], Role.OFFSET) if ids else None
    )
    if token_rows:
        embedding = VocabAdapter(ids, token_rows, device)
    if (token_rows or "lm_head" in settings.targets) and not spec.num_labels:
        if token_rows and not spec.tied_embeddings:
            token_rows = ReplicatedWeight("lm_head.token_rows.weight", len(ids), widths[1], Role.OFFSET)
        head = VocabAdapter(ids, token_rows, device)
        if "lm_head" in settings.targets:
            head.lora_A = ReplicatedWeight("lm_head.lora_A.weight", settings.rank, widths[1])
            head.lora_B = ReplicatedWeight("lm_head.lora_B.weight", spec.vocab_size, settings.rank)
            head.scale = settings.scale
    return embedding, head


def is_adapter(name: str) -> bool:
    """Whether the parameter or canonical tensor of this name belongs to an adapter."""
    return name.endswith((".lora_A.weight", ".lora_B.weight", TOKEN_ROWS))


@contextmanager
def without_adapters(models: Iterable[nn.Module]) -> Iterator[None]:
    """Disables the adapters for a while, so that the models compute what their base does."""
    modules = (module for model in models for module in model.modules())
    adapters = [module for module in modules if isinstance(module, LoraAdapter | VocabAdapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
