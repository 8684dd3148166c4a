"""Reads a PEFT folder, and refuses all but plain LoRA."""

import math
import re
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
    Factors,
    module_kind,
    peft_names,
    peft_places,
    transposed_matrices,
    turned_factors,
)
from drivetrain.checkpoints.peft.weights import AdapterWeights
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.names import EMBEDDING, HEAD, SCORE
from drivetrain.model.places import Place
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import open_tensors, read_json

_FACTOR = re.compile(r"(?P<module>.*?)(?P<inner>\.base_layer)?\.lora_A\.weight")
# Any other setting that is in use may change the arithmetic in a way that the tensors do not show.
_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config",
    "exclude_modules", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "target_parameters", "task_type", "use_rslora", "modules_to_save",
    "trainable_token_indices", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out",
}  # fmt: skip
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base model
_ADVICE = "merge it with PEFT's merge_and_unload, and use the result"


def read_settings(folder: Path) -> dict[str, Any]:
    """An adapter's `adapter_config.json`, if it describes plain LoRA."""
    settings = read_json(folder / ADAPTER_CONFIG)
    unsupported = [] if settings.get("peft_type") == "LORA" else ["peft_type"]
    unsupported += [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITS:
        unsupported.append("init_lora_weights")
    if settings.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
        unsupported.append("task_type")
    if unsupported:
        first = f"{unsupported[0]} = {settings.get(unsupported[0])!r:.60}"
        raise InputError(f"only plain LoRA is read, and this has {first}; {_ADVICE}")
    return settings


def read_changes(folder: Path, base: StoredWeights) -> AdapterWeights:
    """Reads an adapter's weights, and accounts for every tensor."""
    if not (folder / ADAPTER_TENSORS).exists():
        raise InputError(
            f"there is no {ADAPTER_TENSORS}; pickled weights (.bin, .pt) are not read, as they can run code"
        )
    settings, sizes = read_settings(folder), canonical_shapes(base.spec)
    sizes.setdefault(HEAD, sizes[EMBEDDING])
    if settings.get("task_type") == "SEQ_CLS":
        sizes.setdefault(SCORE, (1, base.spec.hidden_size))
    own, turned, parts = peft_names(base), transposed_matrices(base.spec), defaultdict[str, dict[str, Place]](dict)
    for places in (peft_places(base), peft_places(base, stacked=True)):
        for name, place in places.items():
            parts[place.stored][name] = place
    for name, size in sizes.items():
        parts.setdefault(name, {name: Place(name, size)})
    names = {stored: name for stored, places in parts.items() for name, place in places.items() if place.is_whole}
    with open_tensors(folder / ADAPTER_TENSORS) as file:
        tensors = {key.removeprefix(PREFIX): file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
    factors: Factors = {}
    for match in filter(None, map(_FACTOR.fullmatch, list(tensors))):
        a, b = tensors.pop(match[0]), tensors.pop(match[0].replace("lora_A", "lora_B"), None)
        if b is None or a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
            raise InputError(f"{match[0]} has no lora_B of the same rank")
        module, stored, experts = _target(match["module"], a, b, base.spec)
        if not (found := parts.get(stored)):
            raise InputError(f"{match[0]} fits no matrix of the base model; {_ADVICE}")
        for name, place in found.items():
            own_a, own_b = a.chunk(experts)[place.expert or 0], b[:, place.expert or 0 :: experts]
            size = len(place.own_rows(own_b)), own_a.shape[1]
            whole = place.rows is None or len(b) == place.shape[-1 if place.transposed else -2]
            if not (whole and _fits(name, size[::-1] if name in turned else size, sizes)):
                raise InputError(f"{match[0]} fits no matrix of the base model; {_ADVICE}")
            scale = _scale(settings, module, len(own_a)) / base.stored_factor(name)
            factors[name] = own_a, place.own_rows(own_b) * scale
    changes = AdapterWeights(turned_factors(factors, base.spec))
    for key, tensor in tensors.items():
        name = names.get(key.replace(".base_layer", "").replace(ROWS, ".weight"), "")
        if key.endswith(ROWS) and name in TABLES and tensor.shape[1:] == sizes[name][1:]:
            changes.rows[name] = _token_ids(settings, own[name], len(tensor)), tensor
        elif _fits(name, tuple(tensor.shape), sizes):
            changes.whole[name] = tensor / base.stored_factor(name)
        else:
            raise InputError(f"only plain LoRA is read, and this also holds {key}; {_ADVICE}")
    if not factors:
        raise InputError(f"{ADAPTER_TENSORS} holds no LoRA weights")
    if SCORE in sizes and not (SCORE in changes.whole or base.spec.num_labels):
        raise InputError(f"it is a classifier's adapter, but {ADAPTER_TENSORS} has no score head with one output")
    if base.spec.tied_embeddings and SCORE not in sizes:
        _follow_tie(changes, settings, base)
    for name in (name for name in TABLES if name in changes.whole):  # PEFT saves a copy of these if in doubt
        if torch.equal(changes.whole[name], base.read(EMBEDDING if base.spec.tied_embeddings else name).float()):
            del changes.whole[name]
    return changes


def _target(module: str, a: Tensor, b: Tensor, spec: ModelSpec) -> tuple[str, str, int]:
    """PEFT's name for what some factors adapt, that tensor's name, and how many experts PEFT has stacked in them."""
    moe = spec.moe
    if not (module.endswith(".experts") and moe and len(a) % moe.num_experts == 0):
        return module, f"{module}.weight", 1
    fused = (len(b), a.shape[1]) == (2 * moe.intermediate_size, spec.hidden_size)
    target = f"{module}.{'gate_up_proj' if fused else 'down_proj'}"
    return target, target, moe.num_experts


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """A module's alpha over its rank, or with rsLoRA over the root of that."""

    def setting(key: str, patterns: str) -> float:
        matches = (v for k, v in (settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
        return float(next(matches, settings.get(key, 8)))

    try:
        stated, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    except (re.error, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{ADAPTER_CONFIG} has a bad rank or alpha: {error}") from None
    if stated != rank:
        raise InputError(f"{module} has rank {rank}, but {ADAPTER_CONFIG} says {stated:g}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _fits(name: str, size: tuple[int, ...], sizes: dict[str, tuple[int, ...]]) -> bool:
    """Whether the base has a tensor of this name and shape. The vocabulary may have been resized."""
    return name in sizes and (size == sizes[name] or (name in TABLES and size[1:] == sizes[name][1:]))


def _token_ids(settings: dict[str, Any], name: str, count: int) -> list[int]:
    """The ids of the embedding's or head's rows that the adapter has trained."""
    ids: Any = settings.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((each for key, each in ids.items() if key.endswith(module_kind(name))), None)
    are_ids = isinstance(ids, list) and all(type(each) is int and 0 <= each < 2**24 for each in ids)
    if not (are_ids and len(ids) == count > 0):
        raise InputError(f"trainable_token_indices in {ADAPTER_CONFIG} does not list the {count} rows of {name}")
    return ids


def _follow_tie(changes: AdapterWeights, settings: dict[str, Any], base: StoredWeights) -> None:
    """Applies an adapter's changes to a tied embedding and head as PEFT would.

    What is loaded into one of two tied matrices reaches both, unless `modules_to_save` has made a copy of it.
    """
    copied = [] if settings.get("ensure_weight_tying") else settings.get("modules_to_save") or []
    own = peft_names(base)
    for name, other in (TABLES, TABLES[::-1]):
        if name in changes.whole and not any(str(module).endswith(module_kind(own[name])) for module in copied):
            changes.whole.setdefault(other, changes.whole[name])
    if EMBEDDING in changes.rows:
        changes.rows.setdefault(HEAD, changes.rows[EMBEDDING])
    if changes.whole.keys() & TABLES or changes.rows:
        stored = base.read(EMBEDDING).float()
        start = F.pad(stored, (0, 0, 0, max(changes.vocab_size - len(stored), 0)))
        changes.unties = not torch.equal(*(changes.replaced(name, start) for name in TABLES))
    changes.unties |= HEAD in changes.factors
