"""Tokenises documents into Megatron's files."""

from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from drivetrain.config.corpus import Documents
from drivetrain.config.rows import InMemoryRows
from drivetrain.data.chat.tokenizer import Tokenizer, start_tokens
from drivetrain.data.corpus.documents import DocumentChunk, read_chunks
from drivetrain.data.corpus.indexed import files_of, token_type, write_index
from drivetrain.data.readers.files import opened
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath
from drivetrain.results import Prepared
from drivetrain.storage import publish

_BATCH = 2**22  # characters that the tokenizer spreads over the cores at once
_LONGEST = 2**30  # tokens in a sequence, whose length is an int32
_ANCHOR = "a"  # goes before a chunk, so that it is not tokenised as the start of a text

Report = Callable[[int, int], None]
"""A progress callback. It gets the bytes read so far, and the tokens written since the last call."""


@dataclass(frozen=True)
class TextSource:
    """Files or rows from Python, and how to find their documents."""

    files: tuple[DataPath | InMemoryRows, ...]
    column: str
    documents: Documents
    limit: int | None = None
    encoding: str | None = None


def size_of(file: DataPath | InMemoryRows) -> int:
    """The bytes by which progress is measured. Rows in memory have none."""
    return file.stat().st_size if isinstance(file, DataPath) else 0


def end_of_document(eod: int | None, tokenizer: Tokenizer, key: str) -> int:
    """The given id, or else the tokenizer's end token. `key` is the setting that an error names."""
    if eod is None and (eod := tokenizer.eos_token_id) is None:
        raise InputError(f"the tokenizer has no end token to put after a document; give its id with {key}")
    return eod


def prepare(text: TextSource, tokenizer: Tokenizer, eod: int, prefix: Path, report: Report) -> Prepared:
    """Tokenises text into `.bin` and `.idx` files at a prefix.

    The index is published last, and without it there is no corpus.
    """
    tokens, index = files_of(prefix)
    with publish(index) as index_path, publish(tokens) as tokens_path:
        with tokens_path.open("wb") as file, ThreadPoolExecutor(1) as pool:
            writer, writing = _Writer(file, tokenizer, eod), None
            for batch, done in _batches(text):  # this thread reads on while the tokenizer works
                if writing:
                    report(done, writing.result())
                writing = pool.submit(writer.add, batch)
            report(done, writing.result() if writing else 0)
        if not writer.lengths:
            raise InputError(f"there is no text in {', '.join(map(str, text.files)):.300}")
        lengths = np.frombuffer(writer.lengths, np.int32)
        with index_path.open("wb") as file:
            write_index(file, writer.dtype, lengths, np.frombuffer(writer.documents, np.int64))
        index.unlink(missing_ok=True)
    return Prepared(tokens.with_suffix(""), len(writer.documents) - 1, int(lengths.sum(dtype=np.int64)), writer.empty)


def _batches(text: TextSource) -> Iterator[tuple[list[DocumentChunk], int]]:
    """Batches of chunks, each with the bytes read by then. There is always a last one."""
    batch: list[DocumentChunk] = []
    handles: list[BinaryIO] = []
    size = done = documents = 0
    previous = opened.set(handles.append)
    try:
        for path in text.files:
            for chunk in read_chunks(path, text.column, text.documents, text.encoding):
                batch.append(chunk)
                if (documents := documents + chunk.last) == text.limit:
                    yield batch, done
                    return
                if (size := size + len(chunk.text) + 64) > _BATCH:
                    yield batch, done + (handles[-1].tell() if handles and not handles[-1].closed else size_of(path))
                    batch, size = [], 0
            done += size_of(path)
            handles.clear()
        yield batch, done
    finally:
        opened.reset(previous)


class _Writer:
    """Tokenises chunks into the `.bin` file, and keeps the lengths for its index."""

    def __init__(self, file: BinaryIO, tokenizer: Tokenizer, eod: int) -> None:
        self.file, self.tokenizer, self.eod = file, tokenizer, eod
        self.dtype, self.start = token_type(max(len(tokenizer), eod + 1)), start_tokens(tokenizer)
        self.lengths, self.documents, self.empty = array("i"), array("q", [0]), 0
        self._anchor = self._encode([_ANCHOR])[0]

    def add(self, batch: list[DocumentChunk]) -> int:
        """Writes a batch, and gives its number of tokens."""
        kept, tokens = [chunk for chunk in batch if chunk.text], array("i")
        self.empty += len(batch) - len(kept)
        encoded = self._encode([chunk.text if chunk.first else _ANCHOR + chunk.text for chunk in kept]) if kept else []
        for chunk, ids in zip(kept, encoded, strict=True):
            ids = self.start + ids if chunk.first else self._unanchored(chunk, ids)
            ids += [self.eod] if chunk.last else []
            if chunk.first or self.lengths[-1] > _LONGEST:
                self.lengths.append(0)
            self.lengths[-1] += len(ids)
            if chunk.last:
                self.documents.append(len(self.lengths))
            tokens.extend(ids)
        self.file.write(np.frombuffer(tokens, np.int32).astype(self.dtype).data)
        return len(tokens)

    def _unanchored(self, chunk: DocumentChunk, ids: list[int]) -> list[int]:
        """A later chunk's ids, without those of the anchor before it."""
        size = len(self._anchor)
        return ids[size:] if ids[:size] == self._anchor else self._encode([chunk.text])[0]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        quiet = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **quiet)["input_ids"]
