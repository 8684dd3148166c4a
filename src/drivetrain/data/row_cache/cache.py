"""Gives each source's rows as an entry: one from the cache, a copy of another host's, or one that is built now."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from drivetrain.activity import pause, phase
from drivetrain.config.data import DataConfig
from drivetrain.console import log
from drivetrain.data.account import Convert, Records
from drivetrain.data.chat.render import Renderer
from drivetrain.data.corpus.cache import name_of
from drivetrain.data.example import Example
from drivetrain.data.ranks import ALONE, agreeing_ranks
from drivetrain.data.readers.files import FileRow
from drivetrain.data.row_cache.blocks import convert_blocks, receive_bytes, send_bytes
from drivetrain.data.row_cache.entry import Entry, EntryWriter
from drivetrain.data.row_cache.folder import ONCE, Draft, RowFolder
from drivetrain.data.row_cache.keys import images_are_unchanged, renderer_key, software_key
from drivetrain.data.row_cache.records import Unstorable
from drivetrain.errors import RunError, first_line

_VISIBLE_SECONDS = 60  # a network file system may take this long to show one host's file to another


@dataclass(frozen=True)
class RowConverter:
    """A `Convert` with all that it depends on, so that its examples can be cached. Those of a bare function are not.

    It may run in other processes, and then changes nothing in this one but the renderer's usage.
    """

    convert: Convert
    renderer: Renderer
    inputs: object  # all that decides an example besides its row and the renderer. Its `repr` counts

    def __call__(self, row: FileRow, remarks: set[str]) -> Example:
        return self.convert(row, remarks)


@dataclass(frozen=True)
class RowSource:
    """Rows that become one entry."""

    name: str
    records: Callable[[], Records]
    key: Callable[[RowFolder], object]
    """Gives a value whose `repr` changes with the records, or None if there is no such value."""


class RowCache:
    """The entries of some sources. All ranks that read together make the same calls."""

    def __init__(self, settings: DataConfig, convert: Convert, sources: Sequence[RowSource]) -> None:
        self.convert, self.renderer = convert, convert.renderer if isinstance(convert, RowConverter) else None
        self.folder: RowFolder | None = None
        self._root, self._has_written = settings.cache_folder, False
        if isinstance(convert, RowConverter):
            self._common = software_key(), renderer_key(convert.renderer), convert.inputs
            try:
                self.folder = RowFolder(self._root, settings.cache_gib)
            except OSError as error:
                self._warn_unusable(error)
        self._sources = [(source, self._key(source)) for source in sources]
        self.ranks = agreeing_ranks([key for _, key in self._sources])
        self._digests: list[str] = []

    def entries(self) -> Iterator[Entry]:
        """Each source's entry. It logs what a first reading of the rows would, and updates the renderer's usage."""
        for source, key in self._sources:
            entry = (self._cached(source, key) if key else None) or self._private(source)
            entry.manifest.account.report(source.name)
            entry.manifest.images.clear()
            if self.renderer:
                self.renderer.add_usage(entry.manifest.usage)
            self._digests.append(entry.digest if entry.path else "")
            yield entry
        if self.folder and (self._has_written or self.ranks.rank == 0):
            self.folder.evict()

    def remembered(self, inputs: object, compute: Callable[[], Any]) -> Any:
        """A JSON value that follows from the entries' examples and these inputs. One rank computes it, and once."""
        name = f"facts-{name_of(software_key(), self._digests, inputs)}" if all(self._digests) else None
        folder = self.folder if name else None
        own = folder.recall(name) if folder and name else None
        names, values = zip(*self.ranks.all_gather_object((name, own)), strict=True)
        ranks = self.ranks if name and len(set(names)) == 1 else ALONE
        value = own if ranks is ALONE else next((value for value in values if value is not None), None)
        if value is None:
            value = ranks.all_gather_object(compute() if ranks.rank == 0 else None)[0]
        if folder and name and own is None and folder.recall(name) is None:
            folder.remember(name, value)
        return value

    def _key(self, source: RowSource) -> str | None:
        rows = source.key(self.folder) if self.folder else None
        return None if rows is None else name_of(self._common, rows)

    def _find(self, key: str) -> Entry | None:
        assert self.folder
        found = map(self.folder.open, [name for name in self.folder.names() if name.startswith(f"{key}-")])
        return next((each for each in found if each and images_are_unchanged(each.manifest.images)), None)

    def _cached(self, source: RowSource, key: str) -> Entry | None:
        """The source's entry in the cache, or None if this rank cannot have one."""
        entry = self._find(key)
        has_it = self.ranks.all_gather_object(entry is not None)
        if not all(has_it):
            with self._drafting(wanted=not entry) as (draft, writer, writers):
                if any(has_it):
                    name = self._copy(entry, has_it.index(True), draft, writers, key)
                else:
                    name = self._build(source, key, draft, writers) if writers else None
            names = self.ranks.all_gather_object(name)
            entry = entry or (None if writer is None else self._published(names[writer]))
        for message in entry.manifest.warnings if entry and any(has_it) else ():
            log.warning(message)
        return entry

    @contextmanager
    def _drafting(self, wanted: bool) -> Iterator[tuple[Draft | None, int | None, list[int]]]:
        """Chooses one rank to write for all that share a folder, which they tell by seeing each other's drafts.

        It yields this rank's draft if it is such a writer, the writer for this rank, and all the writers.
        """
        assert self.folder
        draft = None
        try:
            try:
                draft = Draft(self.folder.path) if wanted else None
            except OSError as error:
                self._warn_unusable(error)
            drafts = self.ranks.all_gather_object(draft and draft.path.name)
            seen = {*self.folder.names(), draft.path.name} if draft else ()
            writer = next((rank for rank, name in enumerate(drafts) if name in seen), None)
            writers = sorted({each for each in self.ranks.all_gather_object(writer) if each is not None})
            yield draft if self.ranks.rank in writers else None, writer, writers
        finally:
            if draft:
                draft.discard()

    def _build(self, source: RowSource, key: str, draft: Draft | None, writers: list[int]) -> str | None:
        """Tokenises the source with the other ranks. A writer returns the name of its entry."""
        writer = EntryWriter(draft.file) if draft else None
        blocks = convert_blocks(source.records(), self.convert, self.renderer, self.ranks, writers, private=False)
        try:
            with closing(blocks):
                for block in blocks:
                    try:
                        if writer:
                            writer.add(block.records, block.sizes, block.manifest)
                    except OSError as error:  # the other ranks still send theirs
                        self._warn_unusable(error)
                        writer = None
                        if self.ranks.size == 1:
                            break
        except Unstorable as kind:
            log.info(f"{source.name} is tokenised at each start, as data.cache cannot hold a row's {kind}")
            return None
        unchanged = all(self.ranks.all_gather_object(self._key(source) == key))
        if not (draft and writer):
            return None
        reusable = unchanged and not writer.manifest.downloads
        if reusable and (other := self._find(key)) and other.path:  # another run was quicker
            return other.path.name
        try:
            writer.finish()
            return self._publish(draft, key if reusable else ONCE)
        except OSError as error:
            self._warn_unusable(error)
            return None

    def _copy(self, entry: Entry | None, sender: int, draft: Draft | None, writers: list[int], key: str) -> str | None:
        """Sends an entry to the hosts that lack it. A writer returns the name of its copy."""
        failure = None
        pieces = entry.pieces() if entry and self.ranks.rank == sender else iter(())
        while writers:
            with phase("copying tokenised rows"):
                piece = next(pieces, b"")
                if not (length := self.ranks.all_gather_object(len(piece))[sender]):
                    break
                for writer in writers if piece else ():
                    send_bytes(self.ranks, piece, writer)
                if draft:
                    piece = receive_bytes(self.ranks, length, sender)
                    try:
                        draft.file.write(piece)
                    except OSError as error:  # the sender goes on
                        failure = error
        try:
            if failure:
                raise failure
            return self._publish(draft, key) if draft else None
        except OSError as error:
            self._warn_unusable(error)
            return None

    def _publish(self, draft: Draft, key: str) -> str:
        self._has_written = True
        return draft.publish(f"{key}-{secrets.token_hex(4)}.rows")

    def _published(self, name: str | None) -> Entry | None:
        """The entry that this rank's writer has just published, if it has, and if it is for this host's images."""
        assert self.folder
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while name and name not in self.folder.names() and time.monotonic() < deadline:
            pause(0.2)
        entry = self.folder.open(name) if name else None
        return entry if entry and images_are_unchanged(entry.manifest.images) else None

    def _private(self, source: RowSource) -> Entry:
        """The source's entry in a temporary file. That has no name, so not even a crash leaves it behind."""
        file: BinaryIO | None = None
        try:
            writer = EntryWriter(file := tempfile.TemporaryFile())  # noqa: SIM115 - closing it can fail
            with closing(convert_blocks(source.records(), self.convert, self.renderer, ALONE, [0], True)) as blocks:
                for block in blocks:
                    writer.add(block.records, block.sizes, block.manifest)
            writer.finish()
            return Entry(os.dup(file.fileno()), None)
        except OSError as error:
            folder = tempfile.tempdir or "a temporary folder"  # it is unset if none could be written
            advice = "Set TMPDIR, or data.cache, to a folder on a disk with more room"
            raise RunError(f"cannot keep the data in {folder}: {_reason(error)}. {advice}") from None
        finally:
            with suppress(OSError):  # on a full disk, closing tries the failed write again
                if file:
                    file.close()

    def _warn_unusable(self, error: OSError) -> None:
        log.warning(
            f"cannot keep tokenised rows in {self._root}: {_reason(error)}. So they are tokenised at each start; "
            "set data.cache to another folder"
        )


def _reason(error: OSError) -> str:
    return error.strerror or first_line(error)
