"""What an adapter does to a model, as changes to canonical tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.checkpoints.peft.names import (
    TABLES,
    Factors,
    turned_factors,
)
from drivetrain.config.lora import LoraConfig
from drivetrain.model.names import EMBEDDING, HEAD, SCORE, VISION
from drivetrain.model.spec import ModelSpec

Reader = Callable[[str], Tensor]


@dataclass
class AdapterWeights:
    """What one adapter does to a model, by canonical name. A tied head has entries of its own."""

    factors: Factors = field(default_factory=dict)
    rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # some ids, and their rows' new values
    whole: dict[str, Tensor] = field(default_factory=dict)
    unties: bool = False

    @property
    def vocab_size(self) -> int:
        """The smallest vocabulary that it fits."""
        sizes = [len(self.whole[name]) for name in TABLES if name in self.whole]
        sizes += [len(self.factors[HEAD][1])] if HEAD in self.factors else []
        return max([0, *sizes, *(max(ids) + 1 for ids, _ in self.rows.values())])

    def replaced(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with whatever the adapter holds in its place, or in that of some rows."""
        if name in self.whole or name in self.rows:
            tensor = tensor.to(torch.float32, copy=True)
        if name in self.whole:
            tensor[: len(self.whole[name])] = self.whole[name]
        if name in self.rows:
            tensor[self.rows[name][0]] = self.rows[name][1]
        return tensor

    def without_head(self) -> "AdapterWeights":
        """What it does to a classifier, which has no LM head."""
        parts: tuple[dict[str, Any], ...] = self.factors, self.rows, self.whole
        factors, rows, whole = ({name: x for name, x in part.items() if name != HEAD} for part in parts)
        return AdapterWeights(factors, rows, whole)

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """A matrix with B @ A added."""
        if name not in self.factors:
            return tensor
        a, b = self.factors[name]
        return tensor.float().addmm(F.pad(b, (0, 0, 0, len(tensor) - len(b))), a)  # tokens may have been added since


def trained_changes(trained: dict[str, Tensor], lora: LoraConfig, spec: ModelSpec, before: Reader) -> AdapterWeights:
    """The adapter that a run's tensors make.

    `before` gives the embedding or the head as the run found it, apart from any factors.
    """
    stems = [name.removesuffix(".lora_A.weight") for name in trained if name.endswith(".lora_A.weight")]
    pairs = {f"{s}.weight": (trained[f"{s}.lora_A.weight"], trained[f"{s}.lora_B.weight"] * lora.scale) for s in stems}
    whole = {name: tensor for name, tensor in trained.items() if name == SCORE or name.startswith(VISION)}
    changes = AdapterWeights(turned_factors(pairs, spec), whole=whole, unties=HEAD in pairs)
    ids = list(spec.trained_ids)
    for name in TABLES[: 1 if spec.num_labels else 2] if ids else ():
        own, shared = (each.replace(".weight", ".token_rows.weight") for each in (name, EMBEDDING))
        changes.rows[name] = ids, before(name)[ids].float() + trained.get(own, trained[shared])
    return changes
