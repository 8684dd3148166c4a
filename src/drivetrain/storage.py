"""Writing that survives a crash, and the small files around the tensors."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drivetrain.config import limits
from drivetrain.config.text import reading
from drivetrain.errors import InputError, RunError, first_line
from drivetrain.remote.path import DataPath

DTYPES = {
    "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
}  # fmt: skip
"""By their names in a safetensors file."""
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BLOCK = 2**23  # values that are converted and written at once


def partial_path(destination: Path) -> Path:
    """The hidden path at which `publish` writes."""
    return destination.with_name(f".{destination.name}.partial")


@contextmanager
def publish(destination: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at. It takes the destination's place once it is on disk, whole."""
    partial = partial_path(destination)
    try:
        with writing(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            _remove(partial)
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync(path)
            if partial.is_dir():
                discard(destination)
            partial.replace(destination)
            sync(destination.parent)
    finally:
        _remove(partial)


@contextmanager
def publish_once(destination: Path) -> Iterator[Path]:
    """`publish` for a folder that processes may write at the same time, without a lock, and that is never replaced.

    Each writes at a hidden path of its own. The first to finish wins, and clears away the others and any that crashes
    have left. So a failure to write is none if the folder is there by then.
    """
    partial = partial_path(destination).with_suffix(f".partial-{secrets.token_hex(8)}")
    try:
        with writing(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync(path)
            partial.rename(destination)  # which fails if that has files
            sync(destination.parent)
    except RunError:
        if not destination.is_dir():
            raise
    else:
        for other in destination.parent.glob(f"{glob.escape(partial_path(destination).name)}*"):
            shutil.rmtree(other, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports an `OSError` as the failure to write this path."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or first_line(error)}") from error


def discard(path: Path) -> None:
    """Hides a folder before deleting it, so that a crash cannot leave half of it under its name."""
    hidden = path.with_name(f".{path.name}.discarded")
    _remove(hidden)
    if path.exists():
        _remove(path.rename(hidden))


def nearest_existing(path: Path) -> Path:
    """The path, or else the closest one above it that exists. A broken link counts."""
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))


def sync(path: Path) -> None:
    """Flushes a file or folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def write_tensors(path: Path, like: Mapping[str, Tensor], tensors: Iterable[Tensor] | None = None) -> None:
    """Writes a safetensors file, holding one tensor at a time. The library's own writer needs them all at once.

    `like` gives the names, shapes and types, and without `tensors` the values too.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, each in like.items():
        start, end = end, end + each.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[each.dtype], "shape": list(each.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    values = iter(like.values() if tensors is None else tensors)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in like.values():
            _write_values(file, each, next(values))


def _write_values(file: BinaryIO, like: Tensor, tensor: Tensor) -> None:
    """Writes a tensor's bytes in the type of `like`, a block at a time."""
    assert tensor.shape == like.shape
    for block in tensor.flatten().split(_BLOCK) if tensor.numel() else ():
        file.write(block.to("cpu", like.dtype).contiguous().view(torch.uint8).numpy().data)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Opens a safetensors file, and reports any failure to read it as bad input."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, cut short or damaged: {first_line(error)}") from None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: DataPath) -> dict[str, Any]:
    """The object in a JSON file, within the limits on size and depth."""
    is_manifest = path.name == "manifest.json"
    most = limits.MAX_MANIFEST if is_manifest else limits.MAX_JSON
    try:
        with reading(path):
            if path.stat().st_size > most:
                raise InputError(f"{path} has more than {most:,} bytes, which is the limit")
            content = json.loads(path.read_bytes())
    except RecursionError:
        raise InputError(f"{path} {limits.TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    if not is_manifest:  # we wrote that one, and going through it would take longer than reading it
        limits.check_depth(content, path)
    return content


def read_versioned(path: DataPath, version: int) -> dict[str, Any]:
    """A JSON file of ours, whose format version may be up to `version`."""
    content = read_json(path)
    if (found := content.get("format_version")) is None:
        raise InputError(f"{path} was not written by Drivetrain")
    if type(found) is not int or found < 1:
        raise InputError(f"{path} is damaged: format_version should be a whole number from 1, and is {found!r:.40}")
    if found > version:
        raise InputError(f"{path} has format version {found}, and this release reads {version}; upgrade Drivetrain")
    return content


def write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    path.write_text(json.dumps(content, indent=indent) + "\n")
