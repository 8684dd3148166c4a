"""Writing that survives a crash, and the small files around the tensors."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drivetrain.errors import InputError, RunError, first_line

SHARD_BYTES = 2**30  # also the most that saving copies off a device at once


@contextmanager
def publish(destination: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at. It takes the destination's place once it is on disk, whole."""
    partial = destination.with_name(f".{destination.name}.partial")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if partial.is_dir():
            discard(destination)
        partial.replace(destination)
        sync(destination.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"cannot write {destination}: {getattr(error, 'strerror', None) or first_line(error)}"
        ) from error
    finally:
        _remove(partial)


def discard(path: Path) -> None:
    """Hides a folder before deleting it, so that a crash cannot leave half of it under its name."""
    hidden = path.with_name(f".{path.name}.discarded")
    _remove(hidden)
    if path.exists():
        _remove(path.rename(hidden))


def sync(path: Path) -> None:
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


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Writes safetensors files, named as transformers names them, and returns each tensor's file."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        save_file(pending, folder / f"{stem}.{len(shards)}", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        pending[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file).chmod(folder.stat().st_mode & 0o666)
        files |= dict.fromkeys(names, file)
    return files


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, cut short or damaged: {first_line(error)}") from None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    content = read_json(path)
    if (found := content.get("format_version")) is None:
        raise InputError(f"{path} was not written by Drivetrain")
    if found != version:
        raise InputError(f"{path} has format version {found}, and this release reads {version}; upgrade Drivetrain")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
