"""The safetensors files of a Hugging Face folder. Block-FP8 and MXFP4 tensors are read as the values that they hold."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.storage import DTYPES, checksum, open_tensors, read_json

INDEX = "model.safetensors.index.json"

_FP8_SCALES, _MXFP4_BLOCKS, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"


class TensorFiles:
    """A folder's tensors by name. Only the files' headers are read until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self.files = weight_files(folder)
        self.headers: dict[str, Tensor] = {}
        """Each tensor on the meta device, in a type that holds it exactly. Scales are not among them."""
        self._paths: dict[str, Path] = {}
        self._fp8: set[str] = set()
        for path in self.files:
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    header = file.get_slice(name)
                    if (kind := header.get_dtype()) == "F8_E4M3":
                        self._fp8.add(name)
                    elif kind not in DTYPES:
                        raise InputError(f"{name} is stored as {kind}, which is not read")
                    empty = torch.empty(header.get_shape(), dtype=DTYPES.get(kind, torch.float32), device="meta")
                    self._paths[name], self.headers[name] = path, empty
        self._block: Any = None  # the rows and columns that share a scale
        if self._fp8:
            self._block = (read_json(folder / "config.json").get("quantization_config") or {}).get("weight_block_size")
        for name in sorted(self._fp8):
            self._check_fp8(name)
        for name in [name for name, each in self.headers.items() if each.dtype == torch.uint8 and each.ndim == 4]:
            if name.endswith(_MXFP4_BLOCKS):
                self._check_mxfp4(name.removesuffix(_MXFP4_BLOCKS))

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor, or one expert's part of a stack."""
        if name in self._fp8:
            values, scales = self._stored(name, expert).float(), self._stored(name + _FP8_SCALES, expert).float()
            scales = scales.repeat_interleave(self._block[1], -1)[..., : values.shape[-1]]
            for rows, scale in zip(values.split(self._block[0], -2), scales.split(1, -2), strict=True):
                rows.mul_(scale)
            return values
        if name not in self._paths:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            parts = (self._stored(name + suffix, expert) for suffix in (_MXFP4_BLOCKS, _MXFP4_SCALES))
            stack = convert_moe_packed_tensors(*(part if expert is None else part[None] for part in parts))
            return stack if expert is None else stack[0]
        return self._stored(name, expert)

    def is_widened(self, name: str) -> bool:
        """Whether the tensor is stored quantised."""
        return name in self._fp8 or name not in self._paths

    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(map(checksum, self.files)).encode()).hexdigest()

    def _stored(self, name: str, expert: int | None) -> Tensor:
        # Opened anew each time, so that the pages of tensors already read are let go.
        with open_tensors(self._paths[name]) as file:
            return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]

    def _check_fp8(self, name: str) -> None:
        """Takes a matrix's scales out of the headers, and refuses any but one for each block."""
        shape, scales, block = self.headers[name].shape, self.headers.pop(name + _FP8_SCALES, None), self._block
        if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
            raise InputError(f"{name} is stored as FP8, but quantization_config has no weight_block_size")
        grid = [*shape[:-2], *(-(-side // size) for side, size in zip(shape[-2:], block, strict=False))]
        if scales is None or list(scales.shape) != grid or len(shape) < 2 or not scales.is_floating_point():
            raise InputError(f"{name} is stored as FP8, and needs {name}{_FP8_SCALES} with the shape {grid}")

    def _check_mxfp4(self, name: str) -> None:
        """Puts a stack of experts in the place of its blocks, which have two values a byte, and their scales."""
        blocks, scales = self.headers.pop(name + _MXFP4_BLOCKS), self.headers.pop(name + _MXFP4_SCALES, None)
        experts, outputs, count, size = blocks.shape
        if scales is None or scales.shape != blocks.shape[:3] or scales.dtype != torch.uint8:
            raise InputError(f"{name}{_MXFP4_BLOCKS} needs {name}{_MXFP4_SCALES}, with a byte for each block")
        self.headers[name] = torch.empty(experts, 2 * count * size, outputs, dtype=torch.bfloat16, device="meta")


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise InputError("there is no model.safetensors; pickled weights (.bin, .pt) can run code, and are not read")
    files = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise InputError(f"{INDEX} has no weight_map")
    return [folder / file for file in sorted(set(files.values()))]
