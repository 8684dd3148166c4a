"""Reads the configured sources as examples."""

from bisect import bisect_right
from collections import abc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from drivetrain.config.data import BaseDataConfig, DataConfig, DataSource
from drivetrain.config.rows import Column
from drivetrain.console import log, plural
from drivetrain.data.account import CUT, Convert, Records, RowAccount, is_cut
from drivetrain.data.chat.render import Renderer
from drivetrain.data.example import Example, TokenSequence, join_turns
from drivetrain.data.images.rows import with_images
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.mock import is_mock, mock_rows
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers import hub, row_formats
from drivetrain.data.readers.files import FileRow, ReadOptions, column_name, data_path, read_rows
from drivetrain.data.readers.folders import data_files
from drivetrain.data.readers.row_formats import ChatRow, Dropped, TextRow
from drivetrain.data.readers.tokenized import token_sequence
from drivetrain.data.row_cache.cache import RowCache, RowConverter, RowSource
from drivetrain.data.row_cache.entry import Entry
from drivetrain.data.row_cache.folder import RowFolder
from drivetrain.data.row_cache.keys import files_key, rows_key
from drivetrain.data.sampler import apportion, permutation
from drivetrain.data.survey import Survey, survey
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath, relative_name

_HASHED_PER_ROW = 2**15  # bytes that are hashed in the time that it takes to read a row
_NOT_IN_AN_EXAMPLE = {"train", "valid", "split", "weights", "shuffle", "cache", "cache_gib"}


class RowEncoder:
    """Turns one row into one example. `remarks` collects what the user should know about that row."""

    def __init__(self, renderer: Renderer, settings: DataConfig, context: int) -> None:
        """By default an example stays within the model's `context`. Nothing is ever generated beyond it."""
        self.renderer, self.settings, self.context = renderer, settings, context
        self.raw = settings.raw or not renderer.has_template
        given = "max_length" in settings.model_fields_set
        self.max_length = settings.max_length if given else min(settings.max_length, context)
        self._named = set(settings.columns).union(*(each.columns for each in (*settings.train, *settings.valid)))

    def converter(self, convert: Convert, *inputs: object) -> RowConverter:
        """A function that uses this encoder, for the cache. `inputs` name it, and are all else that it depends on."""
        settings = self.settings.model_dump(exclude=_NOT_IN_AN_EXAMPLE)
        own = settings, self.raw, self.max_length, self.context, sorted(self._named)
        return RowConverter(convert, self.renderer, (own, inputs))

    def supervised(self, row: FileRow, remarks: set[str]) -> Example:
        """A conversation, a prompt with its completion, plain text or token ids, for `sft`."""
        if row_formats.is_tokenized(row):
            return self._tokenized(row, remarks)
        if row.get("input_ids"):
            remarks.add("with both text and input_ids, of which the text is used (data.ignore leaves either out)")
        row_formats.check_wanted(row, "label" in self._named)
        return Example(tuple(self.sequences(row_formats.supervised(row, self.raw), row, remarks)))

    def pair(self, row: FileRow, remarks: set[str]) -> Example:
        """A chosen and a rejected reply, for `dpo`."""
        row_formats.check_weight(row)
        chosen, rejected = (self.sequences(side, row, remarks) for side in row_formats.pair(row, self.raw))
        if [s.tokens.tobytes() for s in chosen] == [s.tokens.tobytes() for s in rejected]:
            when = " once they are cut" if any(map(is_cut, remarks)) else ""
            raise Dropped(f"chosen and rejected are the same{when}")
        return Example((*chosen, *(replace(sequence, reply=1) for sequence in rejected)))

    def rated_pair(self, row: FileRow, remarks: set[str]) -> Example:
        """A pair with its win rate, for SPPO."""
        if (rate := row_formats.win_rate(row)) is None:
            remarks.add("without a win_rate, for which sppo equals sppo_hard")
        return replace(self.pair(row, remarks), columns={"win_rate": torch.tensor([1.0 if rate is None else rate])})

    def prompt(
        self,
        row: FileRow,
        remarks: set[str],
        change: Callable[[ChatRow | TextRow], ChatRow] | None = None,
        may_be_empty: bool = False,
    ) -> Example:
        """A prompt to sample from, after any `change` to it, with the row's columns for the rewards."""
        for name in row_formats.EXTRAS if row.get("prompt") and "input" not in self._named else ():
            if row.get(name) and str(row[name]).strip() not in str(row["prompt"]):
                raise InputError(
                    f"{name} may be part of the prompt, or only for the rewards; "
                    f"set data.columns.input to {name} for the first, or data.ignore to {name} for the second"
                )
        start = with_images(row_formats.any_prompt(row, self.raw), row, self.renderer.processor)
        start = change(start) if change else start
        row.read |= row.keys()  # the rewards get them all
        said = start.prompt if isinstance(start, TextRow) else "".join(m["content"] for m in start.messages)
        if not (said.strip() or may_be_empty):
            raise Dropped("the prompt is empty")
        if row_formats.ends_with_reply(start):
            remarks.add("whose prompt ends with an assistant's turn, so the reply is another turn after it")
        (tokens, images), length = self.renderer.prompt_with_images(start), min(self.max_length, self.context)
        if len(tokens) >= length:
            what = "data.max_length" if length == self.settings.max_length else "the model's context"
            raise Dropped(f"the prompt fills {what} ({length})")
        sequence = TokenSequence.completing(tokens, [], images)
        return Prompt((sequence,), start=start, row=row.written | row, limit=length - len(tokens))

    def _tokenized(self, row: FileRow, remarks: set[str]) -> Example:
        """The example of a row of `input_ids`."""
        tokenizer = self.renderer.tokenizer
        with_images(TextRow(""), row, self.renderer.processor)  # this refuses any
        sequence = token_sequence(row, self.renderer.vocab_size, (tokenizer.pad_token_id, tokenizer.eos_token_id))
        row_formats.check_wanted(row, "label" in self._named)
        if not len(sequence.target_positions):
            raise Dropped("none of its tokens is a target")
        if self.settings.train_on != "assistant":
            remarks.add("with input_ids, whose labels and masks decide the targets, and not data.train_on")
        return Example(tuple(self._fitted([sequence], remarks)))

    def sequences(self, item: ChatRow | TextRow, row: FileRow, remarks: set[str]) -> list[TokenSequence]:
        """The token sequences of the replies that `data.train_on` selects."""
        limit, train_on, item = self.max_length, self.settings.train_on, with_images(item, row, self.renderer.processor)
        row.unread_keys |= self.renderer.template.unread_keys(item) if isinstance(item, ChatRow) else set()
        turns = []
        for turn in self.renderer.replies(item, train_on != "assistant", remarks):
            turns.append(TokenSequence.completing([], turn.tokens.tolist(), turn.images) if train_on == "all" else turn)
            if len(turn.tokens) > limit and turn.target_positions[0] >= limit:
                break  # later turns start later still
        return self._fitted(turns, remarks)

    def _fitted(self, turns: list[TokenSequence], remarks: set[str]) -> list[TokenSequence]:
        """The turns within `data.max_length`, joined where they can be. Raises `Dropped` if no target is left."""
        limit = self.max_length
        if too_long := any(len(turn.tokens) > limit for turn in turns):
            if self.settings.overlong == "drop":
                raise Dropped(f"longer than data.max_length ({limit})")
            remarks.add(f"{CUT} ({limit})")
        cut = (turn.cut(limit) for turn in turns)
        kept = join_turns([turn for turn in cut if len(turn.target_positions)])
        if not kept:
            reason = ", ".join(["no reply to train on", *sorted(remarks)])
            raise Dropped(f"the prompt fills data.max_length ({limit})" if too_long else reason)
        return kept


@dataclass(frozen=True)
class Dataset:
    """The examples for training, validation and the test."""

    train: list[LazyExamples]  # by source
    valid: abc.Sequence[Example] = ()
    test: abc.Sequence[Example] = ()
    remembered: Callable[[str, Callable[[], Any]], Any] = lambda name, compute: compute()
    """Gives a named JSON value that follows from the examples, from the cache if it is there. All ranks call it."""

    def __iter__(self) -> Iterator[Example]:
        return chain(*self.train, self.valid, self.test)

    def one_of_each(self, name: str, kind: Callable[[Any], Hashable]) -> list[Example]:
        """The first example of each kind, in order. All ranks call it."""
        parts = [*self.train, self.valid, self.test]

        def places() -> list[list[int]]:
            first: dict[Hashable, list[int]] = {}
            for number, part in enumerate(parts):
                for index, example in enumerate(part):
                    first.setdefault(kind(example), [number, index])
            return list(first.values())

        return [parts[number][index] for number, index in self.remembered(name, places)]

    @cached_property
    def survey(self) -> Survey:
        return Survey(**self.remembered("survey", lambda: vars(survey(self.train, self.valid, self.test))))


def load_dataset(settings: DataConfig, convert: Convert, seed: int) -> Dataset:
    """Reads and converts every source, and holds out the shares of `data.split`."""
    # Find every source before reading any: a mistyped name should not wait for a large file.
    train_files = [locate(source, settings, settings.hub_split) for source in settings.train]
    valid_files = [locate(source, settings, "validation") for source in settings.valid]
    validated = {file.resolve() for file in chain(*valid_files)}
    for source, files in zip(settings.train, train_files, strict=True):
        if (folder := data_path(source.path)).is_dir():
            files[:] = [file for file in files if file.resolve() not in validated]
            if not files:
                raise InputError(f"{source.path} has no files to train on, as data.valid names them all")
            names = (relative_name(file, folder) for file in files)
            log.info(f"{source.path}: reading {', '.join(names):.500}")

    sources = [*settings.train, *settings.valid]
    located = zip(sources, train_files + valid_files, strict=True)
    cache, entries = RowCache(settings, convert, [_rows_of(*each, settings) for each in located]), list[Entry]()
    for entry, source in zip(cache.entries(), sources, strict=True):
        _check_columns(source.columns, entry.manifest.account.columns)
        entries.append(entry)
    _check_columns(settings.columns, set().union(*(entry.manifest.account.columns for entry in entries)))

    parts = _examples_in(entries)
    train, valid, test = parts[: len(settings.train)], parts[len(settings.train) :], list[LazyExamples]()
    if settings.split is not None:
        shares = [_split(examples, settings.shares, seed, index) for index, examples in enumerate(train)]
        train, held, test = ([share[part] for share in shares] for part in range(3))
        valid, counts = valid + held, [sum(map(len, part)) for part in (train, held, test)]
        if not all(train) or any(share and not count for share, count in zip(settings.shares, counts, strict=True)):
            only = f"there are only {sum(counts)} examples"
            raise InputError(f'data.split "{settings.split}" leaves a part empty: {only}')
        log.info("data.split: {:,} examples for training, {:,} for validation, {:,} for the test".format(*counts))

    division = len(train), settings.split and (settings.shares, seed)
    dataset = Dataset(
        train, parts[0].joined(valid), parts[0].joined(test), lambda name, f: cache.remembered((name, division), f)
    )
    for name, (count, place) in dataset.survey.overlaps.items():
        rows = plural(count, "training row")
        log.warning(f"{rows} also in the {name} data, first at {place}; that flatters its scores")
    return dataset


def made_dataset(settings: DataConfig, convert: Convert, sources: list[tuple[str, Callable[[], Records]]]) -> Dataset:
    """A dataset of rows that a recipe makes itself. Each named source gives the same rows whenever it is called."""
    cache = RowCache(settings, convert, [RowSource(name, rows, partial(_by_rows, rows)) for name, rows in sources])
    dataset = Dataset(_examples_in(list(cache.entries())), remembered=cache.remembered)
    assert dataset.survey  # now, while all ranks are here
    return dataset


def _examples_in(entries: list[Entry]) -> list[LazyExamples]:
    """Each entry's examples, numbered through all of them."""
    starts = [0, *accumulate(len(entry.table) for entry in entries)]
    table = np.concatenate([entry.table for entry in entries])
    for entry, start, stop in zip(entries, starts, starts[1:], strict=False):
        entry.table = table[start:stop]  # so that it is held once

    def read(number: int) -> Example:
        index = bisect_right(starts, number) - 1
        return entries[index].example(number - starts[index])

    return [LazyExamples(read, table, range(*ends)) for ends in pairwise(starts)]


def locate(
    source: DataSource, settings: BaseDataConfig, default_split: str, other_kinds: tuple[str, ...] = ()
) -> list[DataPath]:
    """A source's files, downloaded if it is on the hub. Mock data and rows from Python have none."""
    path, trains = data_path(source.path), default_split == settings.hub_split
    if source.in_memory and not source.rows:
        raise InputError(f"{source.path} stands for rows that were given from Python; give them again")
    if is_mock(source.path) or source.rows:
        return []
    if path.exists():
        if source.revision:
            raise InputError(f"{path} is no dataset on the hub, so it has no revision")
        if (source.subset or source.split) and not path.is_dir():
            raise InputError(f"{path} is a file, but subset and split choose among the files of a dataset")
        return data_files(path, other_kinds, source.split or ("train" if trains else default_split), source.subset)
    if not hub.could_be_hub_id(source.path):
        raise InputError(f"the data file or folder {path} does not exist")
    subset, revision = source.subset or settings.hub_subset, source.revision or settings.hub_revision
    return [*hub.dataset_files(source.path, subset, source.split or default_split, revision)]


def _rows_of(source: DataSource, files: list[DataPath], settings: DataConfig) -> RowSource:
    """One source's rows, under the user's column names."""
    columns, limit = settings.columns | source.columns, source.max_rows or settings.max_rows
    options = ReadOptions(settings.encoding, tuple(columns.values()))

    def renamed() -> Iterator[tuple[str, FileRow]]:
        found = chain.from_iterable(read_rows(file, options) for file in ([source.rows] if source.rows else files))
        for place, row in islice(mock_rows(settings.max_length) if is_mock(source.path) else found, limit):
            written = row.written if row.repeats_header else {k.strip(): v for k, v in row.written.items()} | row
            yield place, FileRow(row_formats.rename(row, columns, settings.ignore), written, row.folder)

    def key(folder: RowFolder) -> object:
        if source.rows or (limit and files and _are_far_longer(files, limit)):
            return rows_key(renamed())
        content = files_key(files, folder) if files else ("mock", settings.max_length)
        return content and (content, list(columns.items()), limit, options, settings.ignore)

    return RowSource(source.path, renamed, key)


def _are_far_longer(files: list[DataPath], rows: int) -> bool:
    """Whether reading that many rows is quicker than hashing the files."""
    local = [file for file in files if isinstance(file, Path) and file.is_file()]
    return len(local) == len(files) and sum(file.stat().st_size for file in local) > rows * _HASHED_PER_ROW


def _by_rows(rows: Callable[[], Records], folder: RowFolder) -> object:
    return rows_key(rows())


def examples_of(name: str, records: Records, convert: Convert) -> Iterator[Example]:
    """Converts some rows without the cache, and then says what became of them."""
    account = RowAccount()
    yield from account.examples(records, convert)
    account.report(name)


def _check_columns(columns: dict[Column, str], found: set[str]) -> None:
    """Refuses an entry of `data.columns` that names a column which no row has."""
    for role, name in columns.items():
        if column_name(name) not in found:
            present = ", ".join(sorted(found))
            raise InputError(f"no row has the column {name!r}, named for {role}; there are {present:.300}")


def _split(examples: LazyExamples, shares: tuple[float, ...], seed: int, source: int) -> list[LazyExamples]:
    """Divides a source at random for training, validation and the test. Each part keeps the file's order."""
    order = permutation(len(examples), seed, "split", source)
    train, valid, _ = apportion(len(examples), shares)
    parts = order[:train], order[train : train + valid], order[train + valid :]
    return [examples.take(np.sort(part)) for part in parts]
