"""A metric's stored tensors and settings, read without running any of a checkpoint's code."""

import pickle
import warnings
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.checkpoints.locate import with_files
from drivetrain.config.text import library_errors
from drivetrain.errors import InputError, first_line
from drivetrain.storage import open_tensors, read_json

Weights = dict[str, Tensor]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def reading(what: object) -> AbstractContextManager[None]:
    """Turns any exception into an `InputError`. A damaged file can make a library, or a look-up, raise any."""
    return library_errors(f"cannot use {what}")


def choice(setting: str, value: Any, supported: Sequence[Any]) -> Any:
    """Returns a setting's value, or refuses it by name if it is not supported."""
    if value not in supported:
        raise InputError(f"{setting} is {value}; supported: {', '.join(map(str, supported))}")
    return value


def optional_json(path: Path) -> dict[str, Any]:
    """A file of settings that a model may lack."""
    return read_json(path) if path.exists() else {}


def read_weights(name: str, folder: Path, part: str = "") -> Weights:
    """The tensors in a subfolder of the model. The hub is asked for the pickle only if it has no safetensors."""
    for file in (Path(part, file) for file in _WEIGHT_FILES):
        path = with_files(name, folder, [file.as_posix()]) / file
        if path.exists():
            if path.suffix == ".bin":
                return read_pickle(path)
            with open_tensors(path) as stored:
                return {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 - it is no dict
    raise InputError(f"{folder / part} has neither {' nor '.join(_WEIGHT_FILES)}")


def read_pickle(path: Path, entry: str | None = None) -> Weights:
    """The tensors in a torch pickle, or under one entry of it. No code in it runs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # its message advises loading the file unsafely
        raise InputError(f"{path} is damaged, or holds objects that could run code as they load") from None
    except Exception as error:
        raise InputError(f"{path} is missing, cut short or damaged: {first_line(error)}") from None
    weights = content.get(entry) if entry and isinstance(content, dict) else content
    if not (isinstance(weights, dict) and all(type(k) is str and isinstance(v, Tensor) for k, v in weights.items())):
        raise InputError(f"{path} holds no {entry or 'named tensors'}")
    return weights


def take(weights: Weights, key: str, *size: int) -> Tensor:
    """Removes a tensor of that size and returns it in fp32. Those left at the end are the unexpected ones."""
    if key not in weights:
        raise InputError(f"its weights lack {key}")
    if weights[key].shape != size:
        raise InputError(f"its weight {key} has the size {list(weights[key].shape)}, not {list(size)}")
    return weights.pop(key).float()


def take_linear(weights: Weights, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Removes a linear layer's tensors, and returns the layer."""
    layer = nn.Linear(inputs, outputs, bias=bias, device="meta")
    layer.load_state_dict({k: take(weights, f"{name}.{k}", *v.shape) for k, v in layer.named_parameters()}, assign=True)
    return layer


def take_part(weights: Weights, prefix: str) -> Weights:
    """Removes the tensors under a prefix, and returns them without it."""
    return {key.removeprefix(prefix): weights.pop(key) for key in list(weights) if key.startswith(prefix)}


def refuse_unexpected(keys: Collection[str]) -> None:
    if keys:
        raise InputError(f"its weights hold {min(keys)}, which its config has no place for")
