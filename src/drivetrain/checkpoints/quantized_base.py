"""How a source's frozen matrices are quantised: as the settings say, as its adapter was trained, or as it is stored."""

from pathlib import Path
from typing import Any

from drivetrain.checkpoints.hf import FolderWeights, StoredWeights
from drivetrain.checkpoints.peft.weights import AdapterWeights
from drivetrain.checkpoints.transformers_weights import TransformersWeights
from drivetrain.errors import InputError
from drivetrain.model.quantize import layer_matrices
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.storage import read_versioned, write_json

FILE, _VERSION = "adapter_quantization.json", 1
"""The `model.quantize` that an adapter was trained with. PEFT has no place for it."""


def recorded_scheme(adapter: Path) -> str | None:
    """That of the adapter in a folder, if it has one."""
    if not (adapter / FILE).exists():
        return None
    if (scheme := read_versioned(adapter / FILE, _VERSION).get("quantize")) not in ("nf4", "int8"):
        raise InputError(f"{adapter / FILE} should have quantize, as nf4 or int8")
    return scheme


def record_scheme(adapter: Path, scheme: str) -> None:
    write_json(adapter / FILE, {"format_version": _VERSION, "quantize": scheme})


def stored_scheme(config: dict[str, Any]) -> str | None:
    """The scheme that a bitsandbytes checkpoint's `config.json` names, if it is one that we hold."""
    settings = config.get("quantization_config") or {}
    if settings.get("load_in_4bit"):
        return "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else None
    return "int8" if settings.get("load_in_8bit") else None


def quantization_of(
    spec: ModelSpec, is_asked_for: bool, stored: StoredWeights | None, adapters: list[AdapterWeights]
) -> Quantization:
    """The spec's quantisation with its matrices.

    A checkpoint that is stored in that scheme has chosen them, but for the experts that bitsandbytes leaves out.
    """
    assert spec.quantize
    scheme, replaced = spec.quantize.scheme, {name for changes in adapters for name in changes.whole}
    names = {name for name, size in layer_matrices(spec).items() if size[-1] % 2 == 0 and name not in replaced}
    if isinstance(stored, FolderWeights | TransformersWeights):
        chosen = {name for name in names if stored.scheme(name) == scheme}
        if chosen or not is_asked_for:
            names = chosen | {name for name in names if is_asked_for and ".experts." in name}
    if is_asked_for and not names:
        raise InputError("model.quantize finds no linear layer in this model's blocks")
    ranks = (max((len(a) for a, _ in changes.factors.values()), default=0) for changes in adapters)
    return Quantization(scheme, frozenset(names), sum(ranks))
