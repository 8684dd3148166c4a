"""A file or folder at a URL, with the methods of `Path` that readers use."""

import hashlib
import io
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeVar

from drivetrain.errors import InputError
from drivetrain.remote.backends import connect, disconnect
from drivetrain.remote.blocks import BLOCK, BlockReader
from drivetrain.remote.retries import RemoteError, Result, attempt
from drivetrain.remote.urls import WEB, Url, UrlParts, is_chained

# What the back ends call a file's version or its time, the surest first.
_VERSIONS = (
    "ETag", "etag", "generation", "blob_id", "Content-MD5", "mtime", "LastModified", "Last-Modified", "last_modified",
    "modify", "modificationTime", "created",
)  # fmt: skip
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")  # no folders, and a write is atomic


class Status(NamedTuple):
    """What the server says of a path. A web server may leave out the size and the version."""

    is_dir: bool
    st_size: int
    has_size: bool
    version: str | None

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        version = next((str(info[key]) for key in _VERSIONS if info.get(key)), None)
        return cls(info["type"] == "directory", int(info.get("size") or 0), info.get("size") is not None, version)


@dataclass(frozen=True, order=True)
class RemotePath:
    """A path at a URL. It prints without its credentials, and holds no connection, so it can be pickled or forked.

    Every request is retried. One that fails for good raises `FileNotFoundError` or a `RemoteError`.
    """

    _order: tuple[str, ...] = field(init=False, repr=False)  # as local paths sort
    url: UrlParts
    listed: Status | None = field(default=None, compare=False, repr=False)
    """What its folder's listing said, which saves a request for each file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_order", tuple(str(self.url).split("/")))

    @classmethod
    def of(cls, url: str) -> Self:
        if is_chained(url):
            raise InputError(f"cannot use {Url(url):.300}: it is a chain of URLs; name the file or folder itself")
        parts = UrlParts.of(url)
        return cls(parts if parts.scheme in WEB else replace(parts, path=parts.path.rstrip("/")))

    def __str__(self) -> str:
        return str(self.url)

    def __truediv__(self, name: str) -> Self:
        return self._at(posixpath.normpath(f"{self.url.path}/{name.lstrip('/')}").rstrip("/"))

    @property
    def name(self) -> str:
        return self._pure.name

    @property
    def stem(self) -> str:
        return self._pure.stem

    @property
    def suffix(self) -> str:
        return self._pure.suffix

    @property
    def parent(self) -> Self:
        return self._at(self.url.path.rpartition("/")[0])

    @property
    def parents(self) -> tuple[Self, ...]:
        return (self.parent, *self.parent.parents) if self.url.path else ()

    def with_name(self, name: str) -> Self:
        return self._at(f"{self.parent.url.path}/{name}")

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    def expanduser(self) -> Self:
        return self

    def stat(self) -> Status:
        return Status.of(self._request("read", lambda system, name: system.info(name)))

    def exists(self) -> bool:
        return self._status() is not None

    def is_dir(self) -> bool:
        return self.url.scheme not in WEB and bool((status := self._status()) and status.is_dir)

    def is_file(self) -> bool:
        return bool((status := self._status()) and not status.is_dir)

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Iterator[Self]:
        def entries(system: Any, name: str) -> list[dict[str, Any]]:  # S3 also lists a folder's own marker
            return [each for each in system.ls(name, detail=True) if each["name"].strip("/") != name.strip("/")]

        try:
            found = self._request("list", entries)
        except FileNotFoundError:
            if not self.listed:
                raise
            found = []  # some S3 servers go on listing a folder whose files are gone
        for entry in found:
            name = entry["name"].rstrip("/").rpartition("/")[2]
            if name not in ("", ".", ".."):
                yield replace(self._at(f"{self.url.path}/{name}"), listed=Status.of(entry))

    def stamp(self) -> tuple[object, ...]:
        """What tells that the file is as it was: its URL, size and version. It has no credentials.

        On the web, a query may also say which file is meant. If a server gives no version, the file has to be read.
        """
        status = self.stat()
        query = hashlib.sha256(self.url.query.encode()).hexdigest() if self.url.scheme in WEB else None
        if status.version is not None:
            return str(self), query, status.st_size, status.version
        with self.open("rb") as file:
            return str(self), hashlib.file_digest(file, "sha256").hexdigest()

    def open(self, mode: str = "r", encoding: str | None = None) -> Any:
        """Opens it for reading. From a server that serves no ranges, it is first copied to a temporary file."""
        assert mode in ("r", "rb")
        status = self.stat()
        if status.is_dir:
            raise RemoteError(f"cannot read {self}: it is a folder")

        def read_block(start: int, length: int) -> bytes:
            (block,) = self.read_ranges([(start, length)])
            if len(block) != length or (status.st_size > BLOCK and self.stat() != status):
                raise RemoteError(f"{self} has changed while it was being read")
            return block

        if status.has_size and (status.st_size <= BLOCK or self.serves_ranges()):
            file = io.BufferedReader(BlockReader(status.st_size, read_block), 2**16)
        else:
            with self.local_copy() as copy:
                file = copy.open("rb")  # type: ignore[assignment]
        return file if mode == "rb" else io.TextIOWrapper(file, encoding)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """The bytes at these starts and lengths. Where the back end can, it fetches them all at once."""
        starts, ends = [start for start, _ in ranges], [start + length for start, length in ranges]

        def fetch(system: Any, name: str) -> list[bytes]:
            parts = system.cat_ranges([name] * len(ranges), starts, ends)
            for part in parts:
                if isinstance(part, Exception):
                    raise part
            return parts

        return self._request("read", fetch, sum(ends) - sum(starts))

    def serves_ranges(self) -> bool:
        """Whether a part of the file can be read. A simple web server sends all of it."""

        def probe(system: Any, name: str) -> bool:
            headers = system.kwargs["headers"] | {"Range": "bytes=0-0"}
            with system.open(name, block_size=0, size=2, headers=headers) as file:
                return len(file.read(2) + file.read(1)) < 2

        return self.url.scheme not in WEB or self._request("read", probe)

    def download(self, destination: Path) -> None:
        size = self.stat().st_size or 2**40
        self._request("download", lambda system, name: system.get_file(name, str(destination)), size)

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self.download(copy := Path(folder, "copy"))
            yield copy

    def upload(self, source: Path) -> None:
        """Copies a local file here. A crash leaves the old file or the new one, and never a part under this name."""

        def put(system: Any, name: str) -> None:
            if self.url.scheme in _OBJECT_STORES:
                system.put_file(str(source), name)
                return
            folder, _, file = name.rpartition("/")
            system.makedirs(folder, exist_ok=True)
            with source.open("rb") as original, system.open(partial := f"{folder}/.{file}.partial", "wb") as copy:
                shutil.copyfileobj(original, copy, BLOCK)
            if self.url.scheme == "file":
                with Path(partial).open("rb") as written:
                    os.fsync(written.fileno())
            system.mv(partial, name)

        try:
            self._request("write", put, source.stat().st_size)
        except RemoteError:
            source.stat()  # if that is what has gone, this says so
            raise

    def unlink(self) -> None:
        """Deletes the file, if it is there."""
        with suppress(FileNotFoundError):
            self._request("delete", lambda system, name: system.rm_file(name))

    def remove_tree(self) -> None:
        """Deletes the folder, if it is there. fsspec's own `rm` would take a name with `*` or `[` for a pattern."""
        with suppress(FileNotFoundError):
            for entry in list(self.iterdir()):
                if entry.is_dir():
                    entry.remove_tree()
                else:
                    entry.unlink()
            if self.url.scheme not in _OBJECT_STORES:
                self._request("delete", lambda system, name: system.rmdir(name))

    @property
    def _pure(self) -> PurePosixPath:
        return PurePosixPath(self.url.path or "/")

    def _at(self, path: str) -> Self:
        return type(self)(replace(self.url, path=path))

    def _status(self) -> Status | None:
        try:
            return self.listed or self.stat()
        except FileNotFoundError:
            return None

    def _request(self, verb: str, call: Callable[[Any, str], Result], size: int = 0) -> Result:
        def request() -> Result:
            system, name = connect(self.url)
            try:
                return call(system, name)
            except Exception as error:
                if not isinstance(error, FileNotFoundError):
                    disconnect(system)
                raise

        return attempt(self.url, verb, request, size)


DataPath = Path | RemotePath
AnyPath = TypeVar("AnyPath", Path, RemotePath, DataPath)
"""For a function that gives paths of the kind that it gets."""


def relative_name(path: DataPath, folder: DataPath) -> str:
    """The name of a path from a folder that it is in."""
    return PurePosixPath(str(path)).relative_to(str(folder)).as_posix()
