"""Builds the kernels for this machine's CPU, keeps them between runs, and calls them."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from drivetrain.activity import phase
from drivetrain.console import log

_SOURCES = Path(__file__).parent
_CACHE = "~/.cache/drivetrain"
_FLAGS = "-x", "c++", "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC"
_TYPES = {torch.float32: "float", torch.bfloat16: "Bf16"}


def available(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels can run on that device and type. The first call may compile them."""
    return device.type == "cpu" and dtype in _TYPES and _library(dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    """Calls a kernel. The caller answers for each tensor's type, size and strides. Fake tensors are skipped."""
    values: list[object] = [ctypes.c_int64(torch.get_num_threads())]
    for each in arguments:
        if not isinstance(each, Tensor):
            values.append(ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(each or 0))
        elif isinstance(each, torch._subclasses.FakeTensor):
            return
        else:
            values.append(ctypes.c_void_p(each.data_ptr()))
    getattr(_library(dtype), name)(*values)


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for one type, from the cache or newly compiled. None if they cannot be built."""
    try:
        command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, f"-DREAL={_TYPES[dtype]}"]
        # The macros name the compiler's version and the CPU's instructions, so machines can share a home folder.
        inputs = [repr(command).encode(), _run(*command, "-dM", "-E", os.devnull)]
        inputs += [path.read_bytes() for pattern in ("*.h", "*.cpp") for path in sorted(_SOURCES.glob(pattern))]
        name = f"kernels-{hashlib.sha256(b''.join(inputs)).hexdigest()[:32]}.so"
        try:
            return _load(command, Path(os.path.expanduser(_CACHE), name))  # noqa: PTH111 - it raises nothing
        except (OSError, subprocess.CalledProcessError):  # the cache may be read-only, full or damaged
            with tempfile.TemporaryDirectory() as folder:
                return _load(command, Path(folder, name))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        log.debug(f"no fused CPU kernels: {getattr(error, 'stderr', error)}")
        return None


def _load(command: list[str], path: Path) -> ctypes.CDLL:
    """Loads the library, and first builds it unless its checksum holds: a damaged one would end the process."""
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with phase("compiling the CPU kernels"), FileLock(path.with_name(f".{path.name}.lock")):
            if not _is_whole(path):
                partial = path.with_suffix(".partial")
                sources = [word for source in sorted(_SOURCES.glob("*.cpp")) for word in ("-include", str(source))]
                _run(*command, *sources, os.devnull, "-shared", "-o", str(partial))
                path.with_suffix(".sha256").write_bytes(hashlib.sha256(partial.read_bytes()).digest())
                partial.replace(path)
    return ctypes.CDLL(str(path))


def _is_whole(path: Path) -> bool:
    recorded = path.with_suffix(".sha256")
    return path.exists() and recorded.exists() and recorded.read_bytes() == hashlib.sha256(path.read_bytes()).digest()


def _run(*words: str) -> bytes:
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
