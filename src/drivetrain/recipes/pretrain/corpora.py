"""Opens pretraining's sources: corpora as they are, and text once it is tokenised into the cache."""

import hashlib
import resource
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.data import DataSource
from drivetrain.config.rows import InMemoryRows
from drivetrain.console import log, plural
from drivetrain.data.chat.tokenizer import Tokenizer, start_tokens
from drivetrain.data.corpus.cache import Cache, name_of, stamp
from drivetrain.data.corpus.documents import TEXT_KINDS, read_chunks
from drivetrain.data.corpus.indexed import CorpusSplit, IndexedDataset, pair_of
from drivetrain.data.corpus.prepare import TextSource, end_of_document, prepare, size_of
from drivetrain.data.dataset import locate
from drivetrain.data.mock import is_mock
from drivetrain.data.readers.files import data_path
from drivetrain.data.readers.folders import all_files, of_split
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath
from drivetrain.remote.retries import AccessDenied
from drivetrain.results import Prepared
from drivetrain.training.monitoring.progress import display

_ENDINGS = 256  # documents that are looked at for their separator


def tokenise(text: TextSource, tokenizer: Tokenizer, eod: int, prefix: Path) -> Prepared:
    """Writes text as a corpus, with a progress bar and a summary."""
    size = sum(map(size_of, text.files))
    with display.get()("MiB", 0, -(-size // 2**20), True) as progress:
        made = prepare(text, tokenizer, eod, prefix, lambda done, tokens: progress.update(-(-done // 2**20), tokens))
    counts = [plural(made.documents, "document"), plural(made.tokens, "token")]
    if made.empty:
        counts.append(f"{made.empty:,} left out as empty")
    log.info(f"Tokenised {', '.join(file.name for file in text.files):.300}: {', '.join(counts)}")
    return made


def _stamp(file: DataPath | InMemoryRows, text: TextSource) -> object:
    """What tells the cache that a source is as it was. For rows in memory, that is a digest of their documents."""
    if isinstance(file, DataPath):
        return stamp(file)
    digest, documents = hashlib.sha256(), 0
    for chunk in read_chunks(file, text.column, text.documents):
        digest.update(f"{len(chunk.text)},{chunk.last},{chunk.text}".encode())
        documents += chunk.last
        if documents == text.limit:
            break
    return digest.hexdigest()


def _is_prefix(path: DataPath) -> bool:
    """Whether a path names a `.bin/.idx` pair, and not a file or a folder."""
    if path.suffix in (".bin", ".idx"):
        return True
    try:
        return not path.is_file() and any(file.is_file() for file in pair_of(path))
    except AccessDenied:  # which is also what a file that is missing gives without the right to list
        with suppress(AccessDenied):
            if pair_of(path)[1].is_file():
                return True
        raise


class CorpusLoader:
    """Opens the sources of `pretrain`, and checks their ids against the model."""

    def __init__(self, settings: CorpusConfig, source: ModelSource, separates: bool) -> None:
        """`separates` says that the run tells documents apart by `eod`."""
        self.separates = separates
        self.settings, self.source, self.cache = settings, source, Cache(settings.cache_folder)
        with suppress(ValueError):  # each mapped file stays open, and a blend may have thousands
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)

    @cached_property
    def eod(self) -> int:
        """The id that ends a document."""
        source, given = self.source, self.settings.eod
        if source.has_tokenizer:
            given = end_of_document(given, source.tokenizer, "data.eod")
        elif given is None:
            raise InputError(f"{source.name} has no tokenizer to tell which id ends a document; set data.eod")
        if given >= source.spec.vocab_size:
            raise InputError(f"data.eod is {given:,}, but the model's vocabulary has {source.spec.vocab_size:,} ids")
        return given

    def parts(self, entry: DataSource, hub_split: str, shares: tuple[float, ...] = (1,)) -> list[list[CorpusSplit]]:
        """For each corpus of an entry, a part for each share. A folder may hold several, and `mock` has none."""
        if is_mock(entry.path):
            return []
        prefixes = self._prefixes(entry, hub_split)
        if not prefixes:
            corpus = self._text(entry, hub_split)
            self.check_ids(corpus.extremes, entry.path)
            return [CorpusSplit.split(entry.path, corpus, shares, is_text=True)]
        if entry != DataSource(path=entry.path) or self.settings.max_rows:
            raise InputError(f"{entry.path} is tokenised already, so it has no rows, columns or subsets to choose from")
        for_text = {"data.documents": self.settings.documents != "file", "data.columns": self.settings.columns}
        if ignored := [key for key, is_set in for_text.items() if is_set]:
            log.warning(f"{entry.path} is tokenised already, so it ignores {' and '.join(ignored)}")
        corpora = {name: IndexedDataset(prefix, self.cache) for name, prefix in prefixes.items()}
        for name, corpus in corpora.items():
            if self.separates and corpus.size:
                self.check_separator(corpus, name)
            self.check_ids(corpus.extremes, corpus.bin)
        return [CorpusSplit.split(name, corpus, shares, is_text=False) for name, corpus in corpora.items()]

    def _prefixes(self, entry: DataSource, hub_split: str) -> dict[str, DataPath]:
        """The `.bin/.idx` pairs that an entry names, by their names in messages. There are none if it is text."""
        path = data_path(entry.path)
        if _is_prefix(path):
            return {entry.path: path}
        files = all_files(path) if path.is_dir() else []
        if not any(file.suffix == ".idx" for file in files):
            return {}
        pairs = sorted({pair_of(file)[1] for file in files if file.suffix in (".idx", ".bin")})
        pairs = of_split(path, pairs, "train" if hub_split == self.settings.hub_split else hub_split)
        prefixes = {str(index.with_suffix("")): index for index in self._not_held_out(entry, pairs)}
        log.info(f"{entry.path}: reading its {plural(len(prefixes), '.bin/.idx pair')}, and no other file")
        return prefixes

    def check_separator(self, corpus: IndexedDataset, name: str) -> None:
        """Refuses a corpus whose documents do not end in `eod`.

        A corpus from elsewhere may end its documents in another id than this model's tokenizer would.
        """
        ids = np.unique(corpus.endings(_ENDINGS))
        if self.settings.eod is None and self.eod not in ids:
            found = f"in the id {ids[0]}" if len(ids) == 1 else "in no one id"
            advice = f"set data.eod to {ids[0]}" if len(ids) == 1 else "set data.eod to the id that separates them"
            ours = f"the tokenizer's end token is {self.eod}"
            raise InputError(f"the documents of {name} end {found}, but {ours}; {advice}")

    def check_ids(self, ids: np.ndarray, place: object) -> None:
        """Refuses ids outside the model's vocabulary."""
        size = self.source.spec.vocab_size
        if len(outside := ids[~((ids >= 0) & (ids < size))]):
            raise InputError(
                f"{place} has the token {outside[0]:.0f}, which is outside the vocabulary of {self.source.name} "
                f"({size:,} ids); it may have been written with another tokenizer"
            )

    def _not_held_out(self, entry: DataSource, files: Sequence[DataPath]) -> Sequence[DataPath]:
        """A training folder's files, less those that a held-out entry names inside it."""
        folder, held = data_path(entry.path).resolve(), (*self.settings.valid, *self.settings.test)
        if entry in held or not folder.is_dir():
            return files
        paths = [data_path(each.path) for each in held]
        named = {file.resolve() for path in paths for file in (path, pair_of(path)[1])}
        named -= {folder, *folder.parents}
        if not (kept := [file for file in files if named.isdisjoint((file.resolve(), *file.resolve().parents))]):
            raise InputError(f"{entry.path} has no files to train on that data.valid or data.test does not name")
        return kept

    def _text(self, entry: DataSource, hub_split: str) -> IndexedDataset:
        """An entry's text as a corpus in the cache, which is tokenised now unless it is there."""
        settings, files = self.settings, self._not_held_out(entry, locate(entry, self.settings, hub_split, TEXT_KINDS))
        column, limit = (settings.columns | entry.columns).get("text", "text"), entry.max_rows or settings.max_rows
        inputs = (entry.rows,) if entry.rows else tuple(files)
        text = TextSource(inputs, column, settings.documents, limit, settings.encoding)
        tokenizer = self.source.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        stamps = [_stamp(file, text) for file in text.files]
        facts: tuple[object, ...] = (stamps, column, text.documents, limit, self.eod, start_tokens(tokenizer))
        if settings.encoding != "utf-8":  # entries from before that setting keep their names
            facts += (settings.encoding,)
        key = facts, name_of(rules)
        folder = self.cache.private_folder("text", key, lambda to: tokenise(text, tokenizer, self.eod, to / "corpus"))
        return IndexedDataset(folder / "corpus", self.cache)
