"""PEFT's LoRA folders, read and written as two factors for each canonical matrix."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.formats.storage import open_tensors, read_json, write_json, write_tensors
from drivetrain.formats.weights import StoredWeights, stored_name
from drivetrain.model.parts import EMBEDDING, HEAD, canonical_shapes

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"

Factors = dict[str, tuple[Tensor, Tensor]]
"""For a matrix's canonical name, A and B in fp32, such that B @ A is added to it."""

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.*?)(?P<inner>\.base_layer)?\.lora_A\.weight")
# Any other setting that is in use may change the arithmetic in a way that the tensors do not show.
_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config",
    "exclude_modules", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "target_parameters", "task_type", "use_rslora",
}  # fmt: skip
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base model
_ADVICE = "merge it with PEFT's merge_and_unload, and use the result"


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / CONFIG)
    odd = [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
    odd += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _PLAIN_STARTS)
    odd += ["task_type"] * (settings.get("task_type") not in (None, "CAUSAL_LM"))
    if odd := ["peft_type"] if settings.get("peft_type") != "LORA" else odd:
        raise InputError(f"only plain LoRA is read, and this has {odd[0]} = {settings.get(odd[0])!r:.60}; {_ADVICE}")
    return settings


def read_factors(folder: Path, base: StoredWeights) -> Factors:
    """Accounts for every tensor."""
    if not (folder / TENSORS).exists():
        raise InputError(f"there is no {TENSORS}; pickled weights (.bin, .pt) are not read, as they can run code")
    settings, sizes = read_settings(folder), canonical_shapes(base.shape)
    names = {name: name for name in sizes} | {stored_name(name, base.family): name for name in sizes}
    with open_tensors(folder / TENSORS) as file:
        tensors = {key.removeprefix(_PREFIX): file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
    factors: Factors = {}
    for match in filter(None, map(_FACTOR.fullmatch, list(tensors))):
        a, b = tensors.pop(match[0]), tensors.pop(match[0].replace("lora_A", "lora_B"), None)
        if b is None or a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
            raise InputError(f"{match[0]} has no lora_B of the same rank")
        for module, stored, own_a, own_b in _unstacked(match["module"], a, b, base):
            if sizes.get(name := names.get(stored, "")) != (len(own_b), own_a.shape[1]):
                raise InputError(f"{match[0]} fits no matrix of the base model; {_ADVICE}")
            factors[name] = own_a, own_b * (_scale(settings, module, len(own_a)) / base.stored_factor(name))
    for key, tensor in tensors.items():  # PEFT saves a copy of the embedding if in doubt
        name = key.replace(".base_layer", "")
        name = EMBEDDING if name == HEAD and base.shape.tied else name
        if name not in (EMBEDDING, HEAD) or not torch.equal(tensor, base.read(name).float()):
            raise InputError(f"only plain LoRA is read, and this also holds {key}; {_ADVICE}")
    if not factors:
        raise InputError(f"{TENSORS} holds no LoRA weights")
    return factors


def merged(name: str, tensor: Tensor, factors: Factors) -> Tensor:
    return tensor.float().addmm(factors[name][1], factors[name][0]) if name in factors else tensor


def write_adapter(folder: Path, layers: list[Factors], base: StoredWeights, settings: dict[str, Any]) -> None:
    """One adapter that adds what all the `layers` add, so its rank is the sum of theirs.

    PEFT chooses matrices by their last name, and loads the experts' gate or up only with all three of their
    matrices. Those that it will expect without our having trained them get zeros.
    """
    ranks = [max(len(a) for a, _ in factors.values()) for factors in layers]
    kinds = {_kind(name) for factors in layers for name in factors}
    if base.shape.mixture and kinds & {"gate_proj", "up_proj"}:
        kinds |= {"gate_proj", "up_proj", "down_proj"}
    scale = settings["lora_alpha"] / settings["r"]
    tensors: dict[str, Tensor] = {}
    for name, size in canonical_shapes(base.shape).items():
        if len(size) == 2 and _kind(name) in kinds:
            pairs = [factors.get(name, (torch.zeros(0, size[1]), torch.zeros(size[0], 0))) for factors in layers]
            a = torch.cat([F.pad(a, (0, 0, 0, rank - len(a))) for (a, _), rank in zip(pairs, ranks, strict=True)])
            b = torch.cat([F.pad(b, (0, rank - b.shape[1])) for (_, b), rank in zip(pairs, ranks, strict=True)], 1)
            module = _PREFIX + stored_name(name, base.family).removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b * (base.stored_factor(name) / scale)}
    write_tensors(folder / TENSORS, tensors)
    own = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True, "bias": "none"}
    own |= {"r": sum(ranks), "target_modules": sorted({key.split(".")[-3] for key in tensors})}
    own["lora_alpha"] = int(alpha) if (alpha := round(scale * sum(ranks), 9)).is_integer() else alpha
    if any(".experts." in key for key in tensors):
        own["lora_dropout"] = 0.0  # PEFT refuses to load experts' adapters with any other
    write_json(folder / CONFIG, settings | own)


def _kind(name: str) -> str:
    return name.split(".")[-2]


def _unstacked(module: str, a: Tensor, b: Tensor, base: StoredWeights) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """PEFT's name for the target, the matrix's name, and its factors. With transformers 5, PEFT stacks the experts."""
    mixture = base.shape.mixture
    if not (module.endswith(".experts") and mixture and len(a) % mixture.experts == 0):
        yield module, f"{module}.weight", a, b
        return
    fused = (len(b), a.shape[1]) == (2 * mixture.width, base.shape.width)
    target, parts = ("gate_up_proj", ["gate_proj", "up_proj"]) if fused else ("down_proj", ["down_proj"])
    for expert, own_a in enumerate(a.chunk(mixture.experts)):
        for part, own_b in zip(parts, b[:, expert :: mixture.experts].chunk(len(parts)), strict=True):
            yield f"{module}.{target}", f"{module}.{expert}.{part}.weight", own_a, own_b


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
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
