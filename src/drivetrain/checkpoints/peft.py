"""PEFT's LoRA folders, read and written as changes to canonical tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.checkpoints.hf import StoredWeights
from drivetrain.checkpoints.transformers_weights import state_places
from drivetrain.config.lora import LoraConfig
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes, transformers_names
from drivetrain.model.families import FAMILIES
from drivetrain.model.names import EMBEDDING, HEAD, SCORE, VISION
from drivetrain.model.places import Place, places_of
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.storage import open_tensors, read_json, read_versioned, write_json, write_tensors

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
ROPE, _ROPE_VERSION = "adapter_rope.json", 1
"""The rope settings that an adapter was trained with, where they are not its base's. PEFT has no place for them."""

Factors = dict[str, tuple[Tensor, Tensor]]
"""For a matrix's canonical name, A and B in fp32, such that B @ A is added to it."""

Reader = Callable[[str], Tensor]
_TABLES = (EMBEDDING, HEAD)
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows' new values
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
        sizes = [len(self.whole[name]) for name in _TABLES if name in self.whole]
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
    changes, ids = AdapterWeights(_turned(pairs, spec), whole=whole, unties=HEAD in pairs), list(spec.trained_ids)
    for name in _TABLES[: 1 if spec.num_labels else 2] if ids else ():
        own, shared = (each.replace(".weight", ".token_rows.weight") for each in (name, EMBEDDING))
        changes.rows[name] = ids, before(name)[ids].float() + trained.get(own, trained[shared])
    return changes


def _turned(factors: Factors, spec: ModelSpec) -> Factors:
    """The factors, transposed for the layers that hold their matrix so, as GPT-2's do. It is its own inverse."""
    turned = _transposed(spec)
    return {name: (b.T, a.T) if name in turned else (a, b) for name, (a, b) in factors.items()}


def _transposed(spec: ModelSpec) -> set[str]:
    if not spec.transformers:
        return set()
    layers = build.linear_layers(build.skeleton(build.current_config(spec)))
    return {f"{path}.weight" for path, layer in layers.items() if not isinstance(layer, torch.nn.Linear)}


def _peft_places(base: StoredWeights, stacked: bool = False) -> dict[str, Place]:
    """Each canonical tensor's place among those that PEFT names, and the head's even if it is tied.

    Experts are `stacked` if that is asked for, or if the family has no other form.
    """
    spec, shapes = base.spec, canonical_shapes(base.spec)
    head = Place(HEAD, shapes[EMBEDDING])
    if not spec.config:
        return {HEAD: head} | places_of(shapes, FAMILIES[spec.family], stacked)
    names = transformers_names(spec)
    places = {name: replace(place, stored=names[place.stored][0]) for name, place in state_places(spec).items()}
    return {HEAD: replace(head, stored=names[EMBEDDING][-1])} | places


def _peft_names(base: StoredWeights) -> dict[str, str]:
    """PEFT's name for the tensor that holds each canonical one."""
    return {name: place.stored for name, place in _peft_places(base).items()} | {SCORE: SCORE}


def with_rope(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A base's config with the rope that the adapter in `folder` was trained with."""
    if not (folder / ROPE).exists():
        return config
    own = read_versioned(folder / ROPE, _ROPE_VERSION)
    kept = {key: value for key, value in build.text_config(config).items() if not key.startswith("rope_")}
    kept |= {key: own.get(key) for key in ("rope_parameters", "max_position_embeddings")}
    return kept if build.text_config(config) is config else config | {"text_config": kept}


def write_rope(folder: Path, config: dict[str, Any]) -> None:
    own = {key: build.text_config(config)[key] for key in ("rope_parameters", "max_position_embeddings")}
    write_json(folder / ROPE, {"format_version": _ROPE_VERSION} | own)


def read_settings(folder: Path) -> dict[str, Any]:
    """An adapter's `adapter_config.json`, if it describes plain LoRA."""
    settings = read_json(folder / CONFIG)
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
    if not (folder / TENSORS).exists():
        raise InputError(f"there is no {TENSORS}; pickled weights (.bin, .pt) are not read, as they can run code")
    settings, sizes = read_settings(folder), canonical_shapes(base.spec)
    sizes.setdefault(HEAD, sizes[EMBEDDING])
    if settings.get("task_type") == "SEQ_CLS":
        sizes.setdefault(SCORE, (1, base.spec.hidden_size))
    own, turned, parts = _peft_names(base), _transposed(base.spec), defaultdict[str, dict[str, Place]](dict)
    for places in (_peft_places(base), _peft_places(base, stacked=True)):
        for name, place in places.items():
            parts[place.stored][name] = place
    for name, size in sizes.items():
        parts.setdefault(name, {name: Place(name, size)})
    names = {stored: name for stored, places in parts.items() for name, place in places.items() if place.is_whole}
    with open_tensors(folder / TENSORS) as file:
        tensors = {key.removeprefix(_PREFIX): file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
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
    changes = AdapterWeights(_turned(factors, base.spec))
    for key, tensor in tensors.items():
        name = names.get(key.replace(".base_layer", "").replace(_ROWS, ".weight"), "")
        if key.endswith(_ROWS) and name in _TABLES and tensor.shape[1:] == sizes[name][1:]:
            changes.rows[name] = _token_ids(settings, own[name], len(tensor)), tensor
        elif _fits(name, tuple(tensor.shape), sizes):
            changes.whole[name] = tensor / base.stored_factor(name)
        else:
            raise InputError(f"only plain LoRA is read, and this also holds {key}; {_ADVICE}")
    if not factors:
        raise InputError(f"{TENSORS} holds no LoRA weights")
    if SCORE in sizes and not (SCORE in changes.whole or base.spec.num_labels):
        raise InputError(f"it is a classifier's adapter, but {TENSORS} has no score head with one output")
    if base.spec.tied_embeddings and SCORE not in sizes:
        _follow_tie(changes, settings, base)
    for name in (name for name in _TABLES if name in changes.whole):  # PEFT saves a copy of these if in doubt
        if torch.equal(changes.whole[name], base.read(EMBEDDING if base.spec.tied_embeddings else name).float()):
            del changes.whole[name]
    return changes


def _fits(name: str, size: tuple[int, ...], sizes: dict[str, tuple[int, ...]]) -> bool:
    """Whether the base has a tensor of this name and shape. The vocabulary may have been resized."""
    return name in sizes and (size == sizes[name] or (name in _TABLES and size[1:] == sizes[name][1:]))


def _token_ids(settings: dict[str, Any], name: str, count: int) -> list[int]:
    """The ids of the embedding's or head's rows that the adapter has trained."""
    ids: Any = settings.get("trainable_token_indices")
    ids = next((each for key, each in ids.items() if key.endswith(_kind(name))), None) if isinstance(ids, dict) else ids
    are_ids = isinstance(ids, list) and all(type(each) is int and 0 <= each < 2**24 for each in ids)
    if not (are_ids and len(ids) == count > 0):
        raise InputError(f"trainable_token_indices in {CONFIG} does not list the {count} rows of {name}")
    return ids


def _follow_tie(changes: AdapterWeights, settings: dict[str, Any], base: StoredWeights) -> None:
    """Applies an adapter's changes to a tied embedding and head as PEFT would.

    What is loaded into one of two tied matrices reaches both, unless `modules_to_save` has made a copy of it.
    """
    copied = [] if settings.get("ensure_weight_tying") else settings.get("modules_to_save") or []
    own = _peft_names(base)
    for name, other in (_TABLES, _TABLES[::-1]):
        if name in changes.whole and not any(str(module).endswith(_kind(own[name])) for module in copied):
            changes.whole.setdefault(other, changes.whole[name])
    if EMBEDDING in changes.rows:
        changes.rows.setdefault(HEAD, changes.rows[EMBEDDING])
    if changes.whole.keys() & _TABLES or changes.rows:
        stored = base.read(EMBEDDING).float()
        start = F.pad(stored, (0, 0, 0, max(changes.vocab_size - len(stored), 0)))
        changes.unties = not torch.equal(*(changes.replaced(name, start) for name in _TABLES))
    changes.unties |= HEAD in changes.factors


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
    layers, turned = [_turned(changes.factors, base.spec) for changes in stack], _transposed(base.spec)
    places = _peft_places(base, stacked=FAMILIES[base.spec.family].peft_stacks)
    ranks = [max(len(a) for a, _ in factors.values()) for factors in layers]
    scale, rank = settings["lora_alpha"] / settings["r"], sum(ranks)
    sizes, adapted = canonical_shapes(base.spec), {name for factors in layers for name in factors}
    sizes |= {HEAD: tuple(before(HEAD).shape)} if HEAD in adapted else {}
    in_full = bool(base.spec.config) or not all(place.is_whole for place in places.values())
    if not in_full:
        kinds = {_kind(name) for name in adapted}
        if base.spec.moe and kinds & {"gate_proj", "up_proj"}:
            kinds |= {"gate_proj", "up_proj", "down_proj"}
        adapted = {name for name, size in sizes.items() if len(size) == 2 and _kind(name) in kinds}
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
        tensors |= {f"{_PREFIX}{module}.lora_A.weight": a, f"{_PREFIX}{module}.lora_B.weight": b}
        if (count := sum(not place.expert for place, _, _ in own)) > 1:
            wider[target] = count * rank
    replacements, written = _replacements(stack, adapted, before, base)
    write_tensors(folder / TENSORS, tensors | replacements)

    def alpha(rank: int) -> float:
        return int(value) if (value := round(scale * rank, 9)).is_integer() else value

    targets = {name.removesuffix(".weight") if in_full else _kind(name) for name in parts if name not in stacks}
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
    write_json(folder / CONFIG, settings | written)


def _replacements(
    stack: list[AdapterWeights], adapted: set[str], before: Reader, base: StoredWeights
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and settings for what the stack replaces.

    PEFT takes single rows only if the head has no adapter, and otherwise whole matrices.
    """
    ids = sorted({index for changes in stack for each, _ in changes.rows.values() for index in each})
    whole = {name for changes in stack for name in changes.whole}
    names, own_tables = _peft_names(base), _TABLES[: 1 if SCORE in whole else 2]
    if ids and not (whole.intersection(_TABLES) or HEAD in adapted or any(each.unties for each in stack)):
        tables = [EMBEDDING] if base.spec.tied_embeddings else own_tables
        tensors = {_PREFIX + names[name].replace(".weight", _ROWS): before(name)[ids].float() for name in tables}
        settings: dict[str, Any] = {"trainable_token_indices": {_kind(names[name]): ids for name in tables}}
    else:
        tensors, settings, whole = {}, {}, whole.union(own_tables if ids else ())
    others = {module for name, own in names.items() if name not in whole for module in _modules(own)}
    for name in sorted(whole):
        module, _, kind = names[name].rpartition(".")
        inner = ".base_layer" if f"{name.rpartition('.')[0]}.weight" in adapted else ""
        tensors[f"{_PREFIX}{module}{inner}.{kind}"] = before(name).float() * base.stored_factor(name)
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


def _kind(name: str) -> str:
    """The module's own name in a tensor's, such as `q_proj`."""
    return name.split(".")[-2]


def _target(module: str, a: Tensor, b: Tensor, spec: ModelSpec) -> tuple[str, str, int]:
    """PEFT's name for what some factors adapt, that tensor's name, and how many experts PEFT has stacked in them."""
    moe = spec.moe
    if not (module.endswith(".experts") and moe and len(a) % moe.num_experts == 0):
        return module, f"{module}.weight", 1
    fused = (len(b), a.shape[1]) == (2 * moe.intermediate_size, spec.hidden_size)
    target = f"{module}.{'gate_up_proj' if fused else 'down_proj'}"
    return target, target, moe.num_experts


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


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """A module's alpha over its rank, or with rsLoRA over the root of that."""

    def setting(key: str, patterns: str) -> float:
        matches = (v for k, v in (settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
        return float(next(matches, settings.get(key, 8)))

    try:
        stated, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    except (re.error, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{CONFIG} has a bad rank or alpha: {error}") from None
    if stated != rank:
        raise InputError(f"{module} has rank {rank}, but {CONFIG} says {stated:g}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
