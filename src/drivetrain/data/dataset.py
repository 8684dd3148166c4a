"""Reads the configured sources as examples, and accounts for every row."""

import hashlib
import time
from collections import Counter, abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from drivetrain.config.data import BaseDataConfig, DataConfig, DataSource
from drivetrain.config.rows import Column
from drivetrain.console import log, plural
from drivetrain.data.chat.render import Renderer
from drivetrain.data.example import Example, TokenSequence, join_turns
from drivetrain.data.images.rows import with_images
from drivetrain.data.mock import is_mock, mock_rows
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers import hub, row_formats
from drivetrain.data.readers.files import FileRow, ReadOptions, column_name, local_path, read_rows
from drivetrain.data.readers.folders import data_files
from drivetrain.data.readers.row_formats import ChatRow, Dropped, TextRow
from drivetrain.data.readers.tokenized import token_sequence
from drivetrain.data.sampler import apportion, permutation
from drivetrain.data.spool import Spool, Spooled
from drivetrain.errors import InputError


class RowEncoder:
    """Turns one row into one example. `remarks` collects what the user should know about that row."""

    def __init__(self, renderer: Renderer, settings: DataConfig, context: int) -> None:
        """By default an example stays within the model's `context`. Nothing is ever generated beyond it."""
        self.renderer, self.settings, self.context = renderer, settings, context
        self.raw = settings.raw or not renderer.has_template
        given = "max_length" in settings.model_fields_set
        self.max_length = settings.max_length if given else min(settings.max_length, context)
        self._named = set(settings.columns).union(*(each.columns for each in (*settings.train, *settings.valid)))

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
            when = " once they are cut" if any(map(_is_cut, remarks)) else ""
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
            remarks.add(f"{_CUT} ({limit})")
        cut = (turn.cut(limit) for turn in turns)
        kept = join_turns([turn for turn in cut if len(turn.target_positions)])
        if not kept:
            reason = ", ".join(["no reply to train on", *sorted(remarks)])
            raise Dropped(f"the prompt fills data.max_length ({limit})" if too_long else reason)
        return kept


Convert = Callable[[FileRow, set[str]], Example]
_CUT = "cut to data.max_length"
_REPORT_SECONDS = 20


def _is_cut(remark: str) -> bool:
    return remark.startswith(_CUT)


@dataclass(frozen=True)
class Dataset:
    """The examples for training, validation and the test."""

    train: list[Spooled[Example]]  # by source
    valid: abc.Sequence[Example] = ()
    test: abc.Sequence[Example] = ()

    def __iter__(self) -> Iterator[Example]:
        return chain(*self.train, self.valid, self.test)

    def fingerprint(self) -> str:
        """A digest of all examples.

        It changes with any change to the rows, the tokenizer or the template that changes one.
        """
        digest = hashlib.sha256()
        for examples in (*self.train, self.valid, self.test):
            digest.update(b"source")
            for example in examples:
                digest.update(example.extras().encode())
                for sequence in example.sequences:
                    digest.update(b"%d,%d" % (sequence.reply, len(sequence.tokens)))
                    digest.update(sequence.tokens.astype("<i4").tobytes() + sequence.targets.astype("<i4").tobytes())
                    digest.update("".join(placed.image.digest for placed in sequence.images).encode())
        return digest.hexdigest()


def load_dataset(settings: DataConfig, convert: Convert, seed: int) -> Dataset:
    """Reads and converts every source, and holds out the shares of `data.split`."""
    # Find every source before reading any: a mistyped name should not wait for a large file.
    train_files = [locate(source, settings, settings.hub_split) for source in settings.train]
    valid_files = [locate(source, settings, "validation") for source in settings.valid]
    validated = {file.resolve() for file in chain(*valid_files)}
    for source, files in zip(settings.train, train_files, strict=True):
        if Path(source.path).expanduser().is_dir():
            files[:] = [file for file in files if file.resolve() not in validated]
            if not files:
                raise InputError(f"{source.path} has no files to train on, as data.valid names them all")
            names = (file.relative_to(Path(source.path).expanduser()).as_posix() for file in files)
            log.info(f"{source.path}: reading {', '.join(names):.500}")

    found: set[str] = set()  # the names of the columns in any source
    spool = Spool[Example]()

    def read(source: DataSource, files: list[Path]) -> Spooled[Example]:
        return spool.add(_read(source, files, settings, convert, found))

    train, valid = list(map(read, settings.train, train_files)), list(map(read, settings.valid, valid_files))
    _check_columns(settings.columns, found)
    if settings.split is None:
        return _with_overlap_counted(Dataset(train, spool.joined(valid)))

    shares = [_split(examples, settings.shares, seed, index) for index, examples in enumerate(train)]
    kept, held, test = ([share[part] for share in shares] for part in range(3))
    dataset = Dataset(kept, spool.joined(valid + held), spool.joined(test))
    counts = [sum(map(len, part)) for part in (kept, held, test)]
    if not all(kept) or any(share and not count for share, count in zip(settings.shares, counts, strict=True)):
        raise InputError(f'data.split "{settings.split}" leaves a part empty: there are only {sum(counts)} examples')
    log.info("data.split: {:,} examples for training, {:,} for validation, {:,} for the test".format(*counts))
    return _with_overlap_counted(dataset)


def _with_overlap_counted(dataset: Dataset) -> Dataset:
    """Warns of training rows that are in the held-out data too, and returns the dataset."""

    def key(example: Example) -> int:
        return hash(
            (*(sequence.tokens.tobytes() for sequence in example.sequences), *(p.image for p in example.images))
        )

    for name, held in (("validation", dataset.valid), ("test", dataset.test)):
        keys = set(map(key, held))
        if same := [example.origin for example in chain(*dataset.train if keys else ()) if key(example) in keys]:
            rows = plural(len(same), "training row")
            log.warning(f"{rows} also in the {name} data, first at {same[0]}; that flatters its scores")
    return dataset


def locate(
    source: DataSource, settings: BaseDataConfig, default_split: str, other_kinds: tuple[str, ...] = ()
) -> list[Path]:
    """A source's files, downloaded if it is on the hub. Mock data and rows from Python have none."""
    path, trains = local_path(source.path), default_split == settings.hub_split
    if source.in_memory and not source.rows:
        raise InputError(f"{source.path} stands for rows that were given from Python; give them again")
    if is_mock(source.path) or source.rows:
        return []
    if path.exists():
        if (source.subset or source.split) and not path.is_dir():
            raise InputError(f"{path} is a file, but subset and split choose among the files of a dataset")
        return data_files(path, other_kinds, source.split or ("train" if trains else default_split), source.subset)
    if not hub.could_be_hub_id(source.path):
        raise InputError(f"the data file or folder {path} does not exist")
    return hub.dataset_files(source.path, source.subset or settings.hub_subset, source.split or default_split)


def _read(
    source: DataSource, files: list[Path], settings: DataConfig, convert: Convert, found: set[str]
) -> Iterator[Example]:
    """One source's examples, under the user's column names. It adds the columns that it has seen to `found`."""
    columns, own, limit = settings.columns | source.columns, set[str](), source.max_rows or settings.max_rows
    options = ReadOptions(settings.encoding, tuple(columns.values()))

    def renamed() -> Iterator[tuple[str, FileRow]]:
        found = chain.from_iterable(read_rows(file, options) for file in ([source.rows] if source.rows else files))
        for place, row in islice(mock_rows(settings.max_length) if is_mock(source.path) else found, limit):
            own.update(row)
            written = row.written if row.repeats_header else {k.strip(): v for k, v in row.written.items()} | row
            yield place, FileRow(row_formats.rename(row, columns, settings.ignore), written, row.folder)

    yield from examples_of(source.path, renamed(), convert)
    _check_columns(source.columns, own)
    found |= own


def examples_of(name: str, records: Iterator[tuple[str, FileRow]], convert: Convert) -> Iterator[Example]:
    """Converts one source's rows, and then says what became of them."""
    used, dropped, remarked = 0, Counter[str](), Counter[str]()
    filled, read, keys = set[str](), set[str](), set[str]()  # columns, and the keys of messages
    first: dict[str, str] = {}  # a place for each reason and remark
    next_report = time.monotonic() + _REPORT_SECONDS
    for place, row in records:
        if time.monotonic() > next_report:
            log.info(f"tokenising {place}")
            next_report += _REPORT_SECONDS
        remarks: set[str] = set()
        try:
            if row.repeats_header:
                raise Dropped("it repeats the header")
            example = replace(convert(row, remarks), origin=place)
        except Dropped as reason:
            dropped[str(reason)] += 1
            first.setdefault(str(reason), place)
            continue
        except InputError as error:
            raise InputError(f"{place}: {error}") from error.__cause__
        filled.update(name for name, value in row.items() if value is not None)
        read |= row.read
        keys |= row.unread_keys
        for remark in sorted(remarks):
            remarked[remark] += 1
            first.setdefault(remark, place)
        used += 1
        yield example

    how = next(filter(_is_cut, remarked), _CUT)
    lost, cut = dropped.total(), remarked.pop(how, 0)
    reasons = [f"{count:,} dropped: {reason}, first at {first[reason]}" for reason, count in dropped.items()]
    if not used:
        raise InputError(f"{name} has no targets to train on: {'; '.join(reasons) or 'it has no rows'}")
    if cut:
        reasons.insert(0, f"{cut:,} {how}, first at {first[how]}")
    for what, names in (("columns", filled - read), ("keys of messages", keys)):
        if names:
            reasons.append(f"{what} that nothing reads: {', '.join(sorted(names)):.300}")
    counts = f"{plural(used + lost, 'row')} read, {used:,} used, {cut:,} cut, {lost:,} dropped"
    log.info("\n  ".join([f"{name}: {counts}", *reasons]))
    for remark, count in remarked.items():
        log.warning(f"{plural(count, 'row')} {remark}, first at {first[remark]}")


def _check_columns(columns: dict[Column, str], found: set[str]) -> None:
    """Refuses an entry of `data.columns` that names a column which no row has."""
    for role, name in columns.items():
        if column_name(name) not in found:
            present = ", ".join(sorted(found))
            raise InputError(f"no row has the column {name!r}, named for {role}; there are {present:.300}")


def _split(examples: Spooled[Example], shares: tuple[float, ...], seed: int, source: int) -> list[Spooled[Example]]:
    """Divides a source at random for training, validation and the test. Each part keeps the file's order."""
    order = permutation(len(examples), seed, "split", source)
    train, valid, _ = apportion(len(examples), shares)
    parts = order[:train], order[train : train + valid], order[train + valid :]
    return [examples.take(np.sort(part)) for part in parts]
