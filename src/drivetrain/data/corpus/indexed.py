"""Megatron's pair of files: bare tokens in `.bin`, and in `.idx` where each sequence and document is."""

import hashlib
import os
import struct
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from drivetrain.config.text import reading
from drivetrain.data.corpus.cache import Arrays, Cache, stamp
from drivetrain.data.readers.files import data_path
from drivetrain.errors import InputError
from drivetrain.remote.path import AnyPath, DataPath, RemotePath
from drivetrain.remote.urls import is_url

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type, sequences, documents + 1
_TYPES = dict(enumerate(map(np.dtype, ("<u1", "<i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))
_BLOCK = 2**20  # items that are checked at once
_SCANNED = 2**28  # tokens that are checked before a run; the others are as it reads them
_SCANNED_REMOTE = 2**22  # the same where each host has to download them


def files_of(prefix: str | Path) -> tuple[Path, Path]:
    """The `.bin` and `.idx` files that are written for a prefix."""
    if is_url(str(prefix)):
        raise InputError(f"a corpus is written to a local path, and not to {prefix}; upload its two files afterwards")
    return pair_of(Path(prefix).expanduser())


def pair_of(prefix: AnyPath) -> tuple[AnyPath, AnyPath]:
    """The `.bin` and `.idx` files of a prefix. Either file's own name may stand for the prefix."""
    name = prefix.name[:-4] if prefix.name.endswith((".bin", ".idx")) else prefix.name
    return prefix.parent / f"{name}.bin", prefix.parent / f"{name}.idx"


def token_type(vocab_size: int) -> np.dtype:
    """The type in which Megatron stores the ids of such a vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def write_index(file: BinaryIO, dtype: np.dtype, lengths: np.ndarray, documents: np.ndarray) -> None:
    """Writes an `.idx` file. `documents` has each one's first sequence, and then the number of sequences."""
    code = next(code for code, kind in _TYPES.items() if kind == dtype)
    file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(documents)))
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    for array, kind in ((lengths, "<i4"), (offsets, "<i8"), (documents, "<i8")):
        file.write(np.ascontiguousarray(array, kind).data)


class IndexedDataset:
    """A `.bin/.idx` corpus, as Megatron's class of that name reads it.

    Opening one reads only its header, once the cache has the result of checking it. Of a remote one, the cache also
    has the index, and the tokens are read by ranges.
    """

    def __init__(self, prefix: str | DataPath, cache: Cache) -> None:
        self.bin: DataPath
        self.bin, self.idx = pair_of(data_path(prefix) if isinstance(prefix, str) else prefix)
        with reading(self.idx):
            self._index_file = cache.local_copy(self.idx)
            self._map_index()
            self.size = self.offset(len(self.lengths))
            facts = cache.arrays("check", (stamp(self.bin), stamp(self.idx)), ("digest", "extremes"), self._check)
        self.digest, self.extremes = facts[0].tobytes().hex(), facts[1]
        """A digest of the index and the first tokens, and the lowest and highest id among those tokens."""

    def offset(self, sequence: int) -> int:
        """Where a sequence starts, in tokens. That of the sequence after the last is the end."""
        if sequence < len(self.lengths):
            return int(self._offsets[sequence]) // self.dtype.itemsize
        return self.offset(sequence - 1) + int(self.lengths[-1]) if sequence else 0

    def offsets(self, sequences: np.ndarray) -> np.ndarray:
        """`offset` for an array of sequences."""
        inside = self._offsets[np.minimum(sequences, len(self.lengths) - 1)] // self.dtype.itemsize
        return np.where(sequences < len(self.lengths), inside, self.size)

    def read(self, runs: list[tuple[int, int]]) -> np.ndarray:
        """The tokens of these starts and lengths, end to end. Unlike a map, a read of a shortened file is no crash."""
        size = self.dtype.itemsize
        with reading(self.bin):
            data = _read_ranges(self.bin, [(start * size, length * size) for start, length in runs])
        if len(data) != size * sum(length for _, length in runs):
            raise InputError(f"{self.bin} has been cut short since the run began")
        return np.frombuffer(data, self.dtype)

    def endings(self, most: int) -> np.ndarray:
        """The last token of some documents from all over the corpus."""
        count = len(self.documents) - 1
        after = self.documents[np.unique(np.linspace(1, count, most).astype(np.int64))[:count]]
        return self.read([(int(end) - 1, 1) for end in np.unique(self.offsets(after)) if end])

    def _map_index(self) -> None:
        """Checks the header, and maps the index's three arrays into memory."""
        with self._index_file.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise InputError(f"{self.idx} is not a Megatron index, or is damaged: it has no MMIDIDX header")
        _, version, code, count, bounds = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise self._damaged(f"its version is {version} and its token type {code}, where 1 and 1 to 8 are known")
        if (expected := _HEADER.size + 12 * count + 8 * bounds) != (size := self._index_file.stat().st_size):
            raise self._damaged(f"it has {size:,} bytes, and its header promises {expected:,}")
        content, self.dtype = np.memmap(self._index_file, mode="r"), _TYPES[code]
        self.lengths = np.frombuffer(content, "<i4", count, _HEADER.size)
        self._offsets = np.frombuffer(content, "<i8", count, _HEADER.size + 4 * count)
        self.documents = np.frombuffer(content, "<i8", bounds, _HEADER.size + 12 * count)

    def _check(self) -> Arrays:
        """Checks the index against the tokens, and gives a digest with the lowest and highest id."""
        end = 0
        for start in range(0, len(self.lengths), _BLOCK):
            sizes = self.lengths[start : start + _BLOCK].astype(np.int64) * self.dtype.itemsize
            ends = end + sizes.cumsum()
            if len(bad := np.flatnonzero((sizes < 0) | (self._offsets[start : start + _BLOCK] != ends - sizes))):
                raise self._damaged(f"sequence {start + bad[0]:,} has an impossible length or offset")
            end = int(ends[-1])
        bounds = self.documents
        if not len(bounds) or bounds[0] or bounds[-1] != len(self.lengths) or (bounds[1:] < bounds[:-1]).any():
            raise self._damaged("its documents do not run from the first sequence to the last")
        is_remote = isinstance(self.bin, RemotePath)
        if isinstance(self.bin, RemotePath) and end > 1 and not self.bin.serves_ranges():
            raise InputError(f"the server of {self.bin} does not serve parts of a file; download the corpus")
        if (size := self.bin.stat().st_size) != end:
            problem = "is cut short" if size < end else "is longer than its index says"
            raise InputError(f"{self.bin} {problem}: it has {size:,} bytes, and {self.idx.name} describes {end:,}")
        with self._index_file.open("rb") as file:
            digest, extremes = hashlib.file_digest(file, "sha256"), [0.0, 0.0]
        scanned = min(self.size, _SCANNED_REMOTE if is_remote else _SCANNED)
        for start in range(0, scanned, _BLOCK):
            tokens = self.read([(start, min(_BLOCK, scanned - start))])
            digest.update(tokens.data)
            extremes = [np.minimum(extremes[0], tokens.min()), np.maximum(extremes[1], tokens.max())]
        return {"digest": np.frombuffer(digest.digest(), np.uint8), "extremes": np.array(extremes, np.float64)}

    def _damaged(self, why: str) -> InputError:
        return InputError(f"{self.idx} is damaged: {why}")


def _read_ranges(path: DataPath, ranges: list[tuple[int, int]]) -> bytes:
    """The bytes of these starts and lengths, end to end. Remote ones that adjoin take one request."""
    if isinstance(path, Path):
        with path.open("rb", buffering=0) as file:
            return b"".join(os.pread(file.fileno(), length, start) for start, length in ranges)
    joined: list[tuple[int, int]] = []
    for start, length in ranges:
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        elif length:
            joined.append((start, length))
    return b"".join(path.read_ranges(joined)) if joined else b""


@dataclass(frozen=True)
class CorpusSplit:
    """Some sequences of a corpus. Only a text with too few of them for its split is cut inside one."""

    name: str
    corpus: IndexedDataset
    sequences: range
    tokens: range

    @classmethod
    def split(cls, name: str, corpus: IndexedDataset, shares: tuple[float, ...], is_text: bool) -> list["CorpusSplit"]:
        """Divides a corpus into shares by Megatron's rule, with Python's rounding of halves to even."""
        count, ends = len(corpus.lengths), list(pairwise([0.0, *accumulate(shares)]))
        spans = [range(round(low * count), round(high * count)) for low, high in ends]
        if is_text and any(share and not span for share, span in zip(shares, spans, strict=True)):
            cuts = [range(round(low * corpus.size), round(high * corpus.size)) for low, high in ends]
            return [cls(name, corpus, range(count), tokens) for tokens in cuts]
        return [cls(name, corpus, span, range(corpus.offset(span.start), corpus.offset(span.stop))) for span in spans]

    @property
    def key(self) -> tuple[str, range, range]:
        return self.corpus.digest, self.sequences, self.tokens

    def starts(self, sequences: np.ndarray) -> np.ndarray:
        """The offsets of sequences that are counted from this split's first."""
        return self.corpus.offsets(sequences + np.int64(self.sequences.start)).clip(self.tokens.start, self.tokens.stop)
