"""Work that is done once for all ranks and later runs, and kept in a folder under the name of its inputs."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from drivetrain.activity import phase
from drivetrain.config.text import reading
from drivetrain.errors import InputError, first_line
from drivetrain.remote.path import DataPath, RemotePath
from drivetrain.storage import publish_once

FORMAT_VERSION = 1  # part of every name, so another release builds its own entries
_OWNER_ONLY = 0o700

Arrays = dict[str, np.ndarray]


def name_of(*inputs: object) -> str:
    """A digest of some values' `repr`."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def stamp(path: DataPath) -> tuple[object, ...]:
    """A file's path, size and time or version, which tell that it is as it was without reading it."""
    if isinstance(path, RemotePath):
        with reading(path):
            return path.stamp()
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


class Cache:
    """The folder `data.cache`, with an entry for each piece of work."""

    def __init__(self, folder: str | Path) -> None:
        self.root = Path(folder).expanduser()

    def folder(self, kind: str, inputs: object, fill: Callable[[Path], object], mode: int = 0o777) -> Path:
        """The entry for these inputs. The first process to come fills it, and the others wait.

        Where locks are local to a host, one process of each host may fill it, and all use the first one's.
        """
        folder = self.root / f"{kind}-{name_of(FORMAT_VERSION, inputs)}"
        if not folder.is_dir():
            with phase(f"building the cached {kind}"), ExitStack() as stack:
                try:
                    self.root.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.root / f".{folder.name}.lock"))
                except OSError as error:
                    raise InputError(f"cannot use {self.root} as data.cache: {error.strerror}") from None
                if not folder.is_dir():
                    with publish_once(folder) as partial:
                        partial.mkdir(mode)
                        fill(partial)
        return folder

    def private_folder(self, kind: str, inputs: object, fill: Callable[[Path], object]) -> Path:
        """`folder` for an entry that only its owner may read. Where another user has made it, this one gets its own."""
        folder = self.folder(kind, inputs, fill, _OWNER_ONLY)
        if not os.access(folder, os.R_OK | os.X_OK):
            return self.folder(kind, (inputs, os.getuid()), fill, _OWNER_ONLY)
        with suppress(OSError):
            folder.chmod(_OWNER_ONLY)
        return folder

    def local_copy(self, path: DataPath) -> Path:
        """The file itself, or if it is remote a copy in the cache."""
        if isinstance(path, Path):
            return path
        before = stamp(path)

        def fill(folder: Path) -> None:
            path.download(folder / "file")
            if stamp(path) != before:
                raise InputError(f"{path} has changed while it was being read")

        return self.folder("download", before, fill) / "file"

    def arrays(
        self, kind: str, inputs: object, names: tuple[str, ...], build: Callable[[], Arrays]
    ) -> list[np.ndarray]:
        """The named arrays of an entry, memory-mapped. They are built if it is missing."""

        def fill(folder: Path) -> None:
            for name, array in build().items():
                np.save(folder / f"{name}.npy", array)

        try:
            folder = self.folder(kind, inputs, fill)
        except MemoryError:
            raise InputError(f"the {kind} of this many samples does not fit in memory; shorten the run") from None
        try:
            return [np.load(folder / f"{name}.npy", mmap_mode="r").view(np.ndarray) for name in names]
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise InputError(f"{folder} is damaged ({first_line(error)}); delete it, and it is built again") from None
        except OSError as error:
            raise InputError(f"cannot read {folder}: {error.strerror}") from None
