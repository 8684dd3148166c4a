"""Writes adapters as a folder that PEFT loads."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.checkpoints.hf import StoredWeights
from drivetrain.checkpoints.peft.names import (
    ADAPTER_CONFIG,
    ADAPTER_TENSORS,
    PREFIX,
    ROWS,
    TABLES,
    module_kind,
    peft_names,
    peft_places,
    transposed_matrices,
    turned_factors,
)
from drivetrain.checkpoints.peft.weights import AdapterWeights, Reader
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.families import FAMILIES
from drivetrain.model.names import EMBEDDING, HEAD, SCORE, VISION
from drivetrain.model.places import Place
from drivetrain.storage import write_json, write_tensors


def write_adapter(
    folder: Path, stack: list[AdapterWeights], before: Reader, base: StoredWeights, settings: dict[str, Any]
) -> None:
    """Writes one adapter that does what the whole `stack` does, so its rank is the sum of theirs.

    `before` gives a tensor as the stack leaves it, apart from the factors. PEFT chooses matrices by their last name,
    and loads the experts' gate or up only with all three of their matrices. Those that it will expect without our
    having trained them get zeros. Where transformers builds the model, or fuses matrices, each is named in full.
    """
    if is_classifier := SCORE in stack[-1].whole:
        stack = [changes.without_head() for changes in stack]
    layers, turned = [turned_factors(changes.factors, base.spec) for changes in stack], transposed_matrices(base.spec)
    places = peft_places(base, stacked=FAMILIES[base.spec.family].peft_stacks)
    ranks = [max(len(a) for a, _ in factors.values()) for factors in layers]
    scale, rank = settings["lora_alpha"] / settings["r"], sum(ranks)
    sizes, adapted = canonical_shapes(base.spec), {name for factors in layers for name in factors}
    sizes |= {HEAD: tuple(before(HEAD).shape)} if HEAD in adapted else {}
    in_full = bool(base.spec.config) or not all(place.is_whole for place in places.values())
    if not in_full:
        kinds = {module_kind(name) for name in adapted}
        if base.spec.moe and kinds & {"gate_proj", "up_proj"}:
            kinds |= {"gate_proj", "up_proj", "down_proj"}
        adapted = {name for name, size in sizes.items() if len(size) == 2 and module_kind(name) in kinds}
    parts: dict[str, list[tuple[Place, Tensor, Tensor]]] = defaultdict(list)
    for name in (name for name in sizes if name in adapted):
        size = sizes[name][::-1] if name in turned else sizes[name]
        pairs = [factors.get(name, (torch.zeros(0, size[1]), torch.zeros(size[0], 0))) for factors in layers]
        ranked = list(zip(pairs, ranks, strict=True))
        a = torch.cat([F.pad(a, (0, 0, 0, own - len(a))) for (a, _), own in ranked])
        b = torch.cat([F.pad(b, (0, own - b.shape[1], 0, size[0] - len(b))) for (_, b), own in ranked], 1)
        parts[places[name].stored].append((places[name], a, b * (base.stored_factor(name) / scale)))

    tensors: dict[str, Tensor] = {}
    wider: dict[str, int] = {}  # the ranks of fused matrices
    stacks = [stored for stored, own in parts.items() if own[0][0].expert is not None]
    for stored, own in parts.items():
        module = target = stored.removesuffix(".weight")
        if stored in stacks:  # PEFT wraps the experts once for each stack, gate_up_proj first
            module = stored.rpartition(".")[0]
            module += ".base_layer" * (stored.endswith("gate_up_proj") and f"{module}.down_proj" in stacks)
        a, b = _fused_factors(own)
        tensors |= {f"{PREFIX}{module}.lora_A.weight": a, f"{PREFIX}{module}.lora_B.weight": b}
        if (count := sum(not place.expert for place, _, _ in own)) > 1:
            wider[target] = count * rank
    replacements, written = _replacements(stack, adapted, before, base)
    write_tensors(folder / ADAPTER_TENSORS, tensors | replacements)

    def alpha(rank: int) -> float:
        return int(value) if (value := round(scale * rank, 9)).is_integer() else value

    targets = {name.removesuffix(".weight") if in_full else module_kind(name) for name in parts if name not in stacks}
    written |= {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
        "inference_mode": True,
        "bias": "none",
    }
    written |= {"r": rank, "lora_alpha": alpha(rank), "target_modules": sorted(targets)}
    if wider:
        written |= {"rank_pattern": wider, "alpha_pattern": {name: alpha(own) for name, own in wider.items()}}
    if stacks:
        written["target_parameters"] = stacks
    if adapted & turned or any(own[0][0].transposed and name not in stacks for name, own in parts.items()):
        written["fan_in_fan_out"] = True
    if any(".experts." in key for key in tensors):
        written["lora_dropout"] = 0.0  # PEFT refuses to load experts' adapters with any other
    write_json(folder / ADAPTER_CONFIG, settings | written)


def _fused_factors(parts: list[tuple[Place, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The factors of a stored tensor, from those of its parts. Its rank is the sum of theirs, for each expert."""
    by_expert: dict[int | None, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for place, a, b in parts:
        if place.rows:
            wide = b.new_zeros(place.shape[-1 if place.transposed else -2], b.shape[1])
            place.own_rows(wide).copy_(b)
        by_expert[place.expert].append((a, wide if place.rows else b))
    lefts = [torch.cat([b for _, b in pairs], 1) for pairs in by_expert.values()]
    return torch.cat([a for pairs in by_expert.values() for a, _ in pairs]), torch.stack(lefts, 2).flatten(1)


def _replacements(
    stack: list[AdapterWeights], adapted: set[str], before: Reader, base: StoredWeights
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and settings for what the stack replaces.

    PEFT takes single rows only if the head has no adapter, and otherwise whole matrices.
    """
    ids = sorted({index for changes in stack for each, _ in changes.rows.values() for index in each})
    whole = {name for changes in stack for name in changes.whole}
    names, own_tables = peft_names(base), TABLES[: 1 if SCORE in whole else 2]
    if ids and not (whole.intersection(TABLES) or HEAD in adapted or any(each.unties for each in stack)):
        tables = [EMBEDDING] if base.spec.tied_embeddings else own_tables
        tensors = {PREFIX + names[name].replace(".weight", ROWS): before(name)[ids].float() for name in tables}
        settings: dict[str, Any] = {"trainable_token_indices": {module_kind(names[name]): ids for name in tables}}
    else:
        tensors, settings, whole = {}, {}, whole.union(own_tables if ids else ())
    others = {module for name, own in names.items() if name not in whole for module in _modules(own)}
    for name in sorted(whole):
        module, _, kind = names[name].rpartition(".")
        inner = ".base_layer" if f"{name.rpartition('.')[0]}.weight" in adapted else ""
        tensors[f"{PREFIX}{module}{inner}.{kind}"] = before(name).float() * base.stored_factor(name)
        module = _outermost(names[name], others) if name.startswith(VISION) else module
        if module and not inner and module not in settings.setdefault("modules_to_save", []):
            settings["modules_to_save"].append(module)
    return tensors, settings


def _outermost(name: str, others: set[str]) -> str:
    """The outermost module around a tensor that is none of the `others`. PEFT cannot save one inside another."""
    return next((module for module in _modules(name) if module not in others), "")


def _modules(name: str) -> list[str]:
    """The modules around a tensor, from the outside in."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]
