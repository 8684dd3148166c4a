"""The file that holds one source's examples: their records, a table of their ends and sizes, and a manifest."""

import hashlib
import json
import os
import struct
import weakref
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from drivetrain.data.account import RowAccount
from drivetrain.data.example import Example
from drivetrain.data.row_cache.records import decode
from drivetrain.data.sizes import Sizes
from drivetrain.errors import RetryableError

FORMAT_VERSION = 1
_MAGIC = b"DTROWS\0\0"
_FOOTER = struct.Struct("<8sIQQI")  # the magic, the version, where the table starts, the examples, and a CRC from there
_CRC = struct.Struct("<I")  # before each record
_PIECE = 2**24


class Damaged(Exception):
    """A file is not a whole entry of this version."""


@dataclass
class Manifest:
    """All that converting some rows has done, besides making their examples."""

    account: RowAccount = field(default_factory=RowAccount)
    warnings: list[str] = field(default_factory=list)  # the readers'
    usage: set[str | int] = field(default_factory=set)  # the renderer's
    images: dict[str, list[Any]] = field(default_factory=dict)  # the digest and any stamp of each file that was read
    downloads: bool = False  # whether an image came from the web, where it can change unseen

    def add(self, later: "Manifest") -> None:
        self.account.add(later.account)
        self.warnings += later.warnings
        self.usage |= later.usage
        # A file that has changed between two reads matches no digest.
        changed = [path for path, (digest, _) in later.images.items() if self.images.get(path, [digest])[0] != digest]
        self.images |= later.images | {path: ["", None] for path in changed}
        self.downloads |= later.downloads


class EntryWriter:
    """Writes an entry, some records at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.manifest = file, Manifest()
        self._ends, self._sizes, self._digest = array("q", [0]), bytearray(), hashlib.sha256()

    def add(self, records: list[bytes], sizes: np.ndarray, manifest: Manifest) -> None:
        for record in records:
            checked = _CRC.pack(zlib.crc32(record)) + record
            self._digest.update(checked)
            self._ends.append(self._ends[-1] + self.file.write(checked))
        self._sizes += sizes.tobytes()
        self.manifest.add(manifest)

    def finish(self) -> None:
        manifest = self.manifest
        content = vars(manifest) | {"account": manifest.account.as_json(), "usage": sorted(manifest.usage, key=str)}
        text = json.dumps(content | {"digest": self._digest.hexdigest()}).encode()
        tail = np.array(self._ends, "<i8").tobytes() + self._sizes + text
        self.file.write(tail)
        self.file.write(_FOOTER.pack(_MAGIC, FORMAT_VERSION, self._ends[-1], len(self._ends) - 1, zlib.crc32(tail)))
        self.file.flush()


class Entry:
    """An open entry. Any thread may read it, also after its file has been deleted."""

    def __init__(self, descriptor: int, path: Path | None) -> None:
        """It takes over the descriptor. A file without a path is this process's own."""
        self.descriptor, self.path, self.size = descriptor, path, os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor)
        end = self.size - _FOOTER.size
        if end < 0:
            raise Damaged
        magic, version, start, count, crc = _FOOTER.unpack(self._bytes(end, self.size))
        if (magic, version) != (_MAGIC, FORMAT_VERSION) or start > end:
            raise Damaged
        tail, columns = self._bytes(start, end), len(Sizes._fields)
        table_size = 8 * (count + 1) + 4 * count * columns
        if zlib.crc32(tail) != crc or table_size > len(tail):
            raise Damaged
        self._ends = np.frombuffer(tail, "<i8", count + 1).copy()
        self.table = np.frombuffer(tail, "<i4", count * columns, self._ends.nbytes).reshape(count, columns).copy()
        """Its examples' `size_table`."""
        try:
            content = json.loads(tail[table_size:])
        except ValueError:
            raise Damaged from None
        self.digest: str = content.pop("digest")
        """That of its records."""
        content |= {"account": RowAccount.from_json(content["account"]), "usage": set(content["usage"])}
        self.manifest = Manifest(**content)

    def example(self, number: int) -> Example:
        try:
            record = self._bytes(*self._ends[number : number + 2].tolist())
            if record[: _CRC.size] != _CRC.pack(zlib.crc32(record := record[_CRC.size :])):
                raise Damaged
        except (OSError, Damaged) as error:
            raise self._lost(error) from None
        return decode(record, private=self.path is None)

    def pieces(self) -> Iterator[bytes]:
        """The whole file. Damage raises before the end, so that it is not passed on."""
        digest, end = hashlib.sha256(), int(self._ends[-1])
        try:
            for start in range(0, self.size, _PIECE):
                piece = self._bytes(start, min(start + _PIECE, self.size))
                digest.update(piece[: max(end - start, 0)])
                yield piece
            if digest.hexdigest() != self.digest:
                raise Damaged
        except (OSError, Damaged) as error:
            raise self._lost(error) from None

    def _bytes(self, start: int, stop: int) -> bytes:
        content = os.pread(self.descriptor, stop - start, start)
        while len(content) < stop - start:
            if not (more := os.pread(self.descriptor, stop - start - len(content), start + len(content))):
                raise Damaged
            content += more
        return content

    def _lost(self, error: Exception) -> RetryableError:
        """The error for an entry that fails in use. A damaged one is deleted, so that a restart does without it."""
        if self.path and isinstance(error, Damaged):
            with suppress(OSError):
                self.path.unlink()
        why = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else "are damaged"
        place = self.path or "a temporary file"
        return RetryableError(f"the tokenised rows in {place} {why}; the next start tokenises them again")
