"""The safetensors files of a Hugging Face folder. Quantised tensors are read as the values that they hold."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.quantized_files import take_quantized
from drivetrain.checkpoints.ranks import checksums
from drivetrain.errors import InputError
from drivetrain.storage import DTYPES, open_tensors, read_json

INDEX = "model.safetensors.index.json"


class TensorFiles:
    """A folder's tensors by name. Only the files' headers are read until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self.files = weight_files(folder)
        self.headers: dict[str, Tensor] = {}
        """Each tensor on the meta device, in a type that holds it exactly. Scales are not among them."""
        self._paths: dict[str, Path] = {}
        for path in self.files:
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    header = file.get_slice(name)
                    if (kind := header.get_dtype()) not in DTYPES:
                        raise InputError(f"{name} is stored as {kind}, which is not read")
                    empty = torch.empty(header.get_shape(), dtype=DTYPES[kind], device="meta")
                    self._paths[name], self.headers[name] = path, empty
        settings = read_json(folder / "config.json").get("quantization_config") or {}
        self.quantized = take_quantized(self.headers, settings, self._stored)
        for name, each in self.quantized.items():
            self.headers[name] = torch.empty(each.shape, dtype=each.dtype, device="meta")

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor, or one expert's part of a stack."""
        return self.quantized[name].read(expert) if name in self.quantized else self._stored(name, expert)

    def scheme(self, name: str) -> str | None:
        """The value of `model.quantize` in which a tensor is stored, if there is one."""
        return self.quantized[name].scheme if name in self.quantized else None

    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(checksums(self.files)).encode()).hexdigest()

    def _stored(self, name: str, expert: int | None = None) -> Tensor:
        # Opened anew each time, so that the pages of tensors already read are let go.
        with open_tensors(self._paths[name]) as file:
            return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise InputError("there is no model.safetensors; pickled weights (.bin, .pt) can run code, and are not read")
    files = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise InputError(f"{INDEX} has no weight_map")
    return [folder / file for file in sorted(set(files.values()))]
