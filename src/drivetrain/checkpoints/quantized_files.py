"""The quantised forms in which a folder may store a tensor: block-FP8, MXFP4, bitsandbytes' and compressed-tensors'.

Each is recognised by the files' headers, and checked against them, since the libraries' kernels trust their sizes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from drivetrain.config.text import library_errors
from drivetrain.errors import InputError
from drivetrain.kernels.quantization import BLOCK, bitsandbytes, dequantize, require
from drivetrain.model.qat import decode

Headers = dict[str, Tensor]


class ReadStored(Protocol):
    """Reads a tensor as the files have it, or one expert's part of a stack."""

    def __call__(self, name: str, expert: int | None = None) -> Tensor: ...


@dataclass(frozen=True)
class QuantizedTensor:
    """A tensor that is widened as it is read."""

    shape: tuple[int, ...]
    read: Callable[[int | None], Tensor]  # all of it, or one expert's part
    dtype: torch.dtype = torch.float32  # a type that holds it exactly
    scheme: str | None = None  # the value of `model.quantize` that holds it exactly, if one does


def take_quantized(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> dict[str, QuantizedTensor]:
    """The quantised tensors by name. Their codes and scales leave the headers. `settings` is `quantization_config`."""
    forms = _compressed_tensors, _block_fp8, _mxfp4, _bitsandbytes_4bit, _bitsandbytes_8bit
    return {name: tensor for form in forms for name, tensor in form(headers, settings, stored)}


Found = Iterator[tuple[str, QuantizedTensor]]


def _block_fp8(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> Found:
    block: Any = settings.get("weight_block_size")  # the rows and columns that share a scale

    def read(name: str, expert: int | None) -> Tensor:
        values, scales = stored(name, expert).float(), stored(f"{name}_scale_inv", expert).float()
        scales = scales.repeat_interleave(block[1], -1)[..., : values.shape[-1]]
        for rows, scale in zip(values.split(block[0], -2), scales.split(1, -2), strict=True):
            rows.mul_(scale)
        return values

    for name in sorted(name for name, header in headers.items() if header.dtype == torch.float8_e4m3fn):
        shape, scales = headers.pop(name).shape, headers.pop(f"{name}_scale_inv", None)
        if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
            raise InputError(f"{name} is stored as FP8, but quantization_config has no weight_block_size")
        grid = [*shape[:-2], *(-(-side // size) for side, size in zip(shape[-2:], block, strict=False))]
        if scales is None or list(scales.shape) != grid or len(shape) < 2 or not scales.is_floating_point():
            raise InputError(f"{name} is stored as FP8, and needs {name}_scale_inv with the shape {grid}")
        yield name, QuantizedTensor(shape, partial(read, name))


def _mxfp4(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> Found:
    """Stacks of experts, as blocks that have two values a byte."""

    def read(name: str, expert: int | None) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        parts = (stored(name + suffix, expert) for suffix in ("_blocks", "_scales"))
        stack = convert_moe_packed_tensors(*(part if expert is None else part[None] for part in parts))
        return stack if expert is None else stack[0]

    for name in _stems(headers, "_blocks"):
        if headers[f"{name}_blocks"].dtype != torch.uint8 or headers[f"{name}_blocks"].ndim != 4:
            continue
        blocks, scales = headers.pop(f"{name}_blocks"), headers.pop(f"{name}_scales", None)
        experts, outputs, count, size = blocks.shape
        if scales is None or scales.shape != blocks.shape[:3] or scales.dtype != torch.uint8:
            raise InputError(f"{name}_blocks needs {name}_scales, with a byte for each block")
        yield name, QuantizedTensor((experts, 2 * count * size, outputs), partial(read, name), torch.bfloat16)


def _bitsandbytes_4bit(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> Found:
    def read(name: str, keys: list[str], expert: int | None) -> Tensor:
        library = bitsandbytes().functional
        state = library.QuantState.from_dict({key: stored(key) for key in keys}, torch.device("cpu"))
        state.dtype = torch.float32
        return library.dequantize_4bit(stored(name).view(torch.uint8).view(-1, 1), state)

    for kind in ("nf4", "fp4"):
        for name in _stems(headers, suffix := f".quant_state.bitsandbytes__{kind}"):
            require("bitsandbytes", "this checkpoint")
            with library_errors(f"{name}{suffix} is damaged"):
                state = bitsandbytes().utils.unpack_tensor_to_dict(stored(name + suffix))
                outputs, inputs = map(int, state["shape"])
                blocks = math.ceil(outputs * inputs / int(state["blocksize"]))
                sizes = {"": math.ceil(outputs * inputs / 2), ".absmax": 4 * blocks, ".quant_map": 4 * 16}
                if "nested_blocksize" in state:  # its scales are quantised too
                    nested = 4 * math.ceil(blocks / int(state["nested_blocksize"]))
                    sizes |= {".absmax": blocks, ".nested_absmax": nested, ".nested_quant_map": 4 * 256}
            for part, size in sizes.items():
                if (header := headers.pop(name + part, None)) is None or header.nbytes != size:
                    raise InputError(f"{name} is stored in 4 bits, and needs {name}{part} with {size:,} bytes")
            del headers[name + suffix]
            keys = [name + part for part in (*sizes, suffix) if part]
            scheme = "nf4" if kind == "nf4" and state["blocksize"] == BLOCK else None
            yield name, QuantizedTensor((outputs, inputs), partial(read, name, keys), scheme=scheme)


def _bitsandbytes_8bit(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> Found:
    def read(module: str, expert: int | None) -> Tensor:
        bitsandbytes()
        return dequantize(stored(f"{module}.weight"), stored(f"{module}.SCB").float())

    for module in _stems(headers, ".SCB"):
        require("bitsandbytes", "this checkpoint")
        codes, scales = headers.pop(f"{module}.weight", None), headers.pop(f"{module}.SCB")
        if codes is None or codes.dtype != torch.int8 or codes.ndim != 2 or scales.shape != codes.shape[:1]:
            raise InputError(f"{module}.SCB needs {module}.weight in int8, with a row for each of its scales")
        if headers.pop(f"{module}.weight_format", None) is not None and stored(f"{module}.weight_format").any():
            raise InputError(f"{module}.weight is not stored row by row; save it again with today's bitsandbytes")
        yield f"{module}.weight", QuantizedTensor(codes.shape, partial(read, module), scheme="int8")


def _compressed_tensors(headers: Headers, settings: dict[str, Any], stored: ReadStored) -> Found:
    """Symmetric weights with a scale for each row or group, as `train.qat` exports them."""

    def read(name: str, shape: tuple[int, ...], bits: int, expert: int | None) -> Tensor:
        if not bits:
            return decode(stored(name), stored(f"{name}_scale"))
        from compressed_tensors.compressors import unpack_from_int32

        return decode(unpack_from_int32(stored(f"{name}_packed"), bits, torch.Size(shape)), stored(f"{name}_scale"))

    for module in _stems(headers, ".weight_scale") if settings.get("quant_method") == "compressed-tensors" else ():
        name, bits = f"{module}.weight", 0
        with library_errors(f"{name} is not stored as symmetric codes with a scale for each row or group"):
            if f"{name}_packed" in headers:
                require("compressed_tensors", "this checkpoint")
                (bits,) = {group["weights"]["num_bits"] for group in settings["config_groups"].values()}
                outputs, inputs = stored(f"{name}_shape").tolist()
                fits = headers.pop(f"{name}_packed").shape == (outputs, math.ceil(inputs * bits / 32))
                del headers[f"{name}_shape"]
            else:
                (outputs, inputs), fits = headers.pop(name).shape, True
            rows, groups = headers.pop(f"{name}_scale").shape
            if not fits or rows != outputs or inputs % groups or {f"{name}_zero_point", f"{name}_g_idx"} & set(headers):
                raise ValueError("its tensors say otherwise")
        yield name, QuantizedTensor((outputs, inputs), partial(read, name, (outputs, inputs), bits))


def _stems(headers: Headers, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in headers if name.endswith(suffix)]
