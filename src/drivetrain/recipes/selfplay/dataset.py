"""Self-play's data: the sentences of each round, those that it is scored on, and the cold start's examples."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log, plural
from drivetrain.data.dataset import RowEncoder, made_dataset
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import rename
from drivetrain.data.sampler import permutation
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.translation import corpus
from drivetrain.recipes.selfplay.translation.evaluation import cases
from drivetrain.recipes.selfplay.translation.languages import Direction, Language, directions, languages
from drivetrain.recipes.selfplay.translation.prompts import RECORD, PromptFormat, TranslationRequest
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import BatchSource, RowDataset


@dataclass(frozen=True, eq=False, kw_only=True)
class Sentence(Example):
    """The root of a tree. Its one sequence is the plain prompt, for `inspect`."""

    text: str
    direction: Direction
    seed: int


class SelfplayDataset(BatchSource):
    """Self-play's batch source, whose batches are the sentences of a round.

    The directions take turns, and each language's sentences come in a seeded order, which is new in each epoch.
    """

    def __init__(self, config: SelfplayConfig, source: ModelSource) -> None:
        self.config, settings, data = config, config.translation, config.data
        with blame("translation.languages"):
            wanted = languages(settings.languages)
        self.texts = corpus.monolingual(data.train, wanted, data.max_rows, data.encoding)
        self.languages = wanted or sorted(self.texts)
        if len(self.languages) < 3:
            raise InputError(
                f"self-play passes each translation through a third language, but there are only "
                f"{' and '.join(map(str, self.languages))}; add one to data.train or translation.languages"
            )
        with blame("translation.directions"):
            self.directions = directions(settings.directions, self.languages)
        if missing := [each.source for each in self.directions if each.source not in self.texts]:
            raise InputError(f"data.train has no text in {missing[0]}; add some, or set translation.directions")

        self.reader = RowEncoder(source.renderer, config.sft().data, source.spec.context_length)
        self.wording = PromptFormat.chosen(settings, source, data.raw)
        self.reader.raw = self.wording.raw
        source.renderer.has_turns |= not self.wording.raw
        source.config[RECORD] = self.wording.record(self.languages)

        trained = self.directions + [each.back for each in self.directions if config.selfplay.back_translation]
        valid = corpus.references(data.valid, self.languages, data.max_rows, data.encoding)
        self.cold = self._cold_start(trained) if config.cold.data else None
        self.cases = cases(valid, sorted(trained), "data.valid") if data.valid else []
        for case in self.cases:
            with blame(valid[case.row].origin):
                self.wording.check(case.request, source)
        self.valid, self.test = [Example((), name) for name in data.valid], list[Example]()

        self.epoch_size = sum(len(self.texts[each]) for each in {each.source for each in self.directions})
        self.batches_per_epoch = self.epoch_size / config.selfplay.sentences
        self._orders: dict[Language, tuple[int, np.ndarray]] = {}
        self._cached: tuple[int, list[Example]] = (0, [])

    def batch(self, number: int) -> list[Example]:
        """The sentences of a round, counted from 1."""
        if self._cached[0] != number:
            size = self.config.selfplay.sentences
            self._cached = number, [self._sentence(at) for at in range((number - 1) * size, number * size)]
        return self._cached[1]

    def first_examples(self, number: int) -> Iterator[Example]:
        if self.cold and self.config.cold.trains:
            return self.cold.first_examples(number)
        return super().first_examples(number)

    def fingerprint(self) -> str:
        """A hash of the texts, the prompts and the cold start's data, by which a resumed run knows them."""
        first = self.reader.renderer.prompt(self.wording.start(TranslationRequest("?", self.directions[0])))
        valid = [(str(case.direction), case.source, case.reference) for case in self.cases]
        rest = valid, first, self.wording.instructions, self.cold and self.cold.fingerprint()
        # Saved runs have the hash of `ascii(({code: [text, ...], ...}, *rest))`, which would not fit in memory.
        digest = hashlib.sha256(b"({")
        for number, (each, lines) in enumerate(self.texts.items()):
            digest.update(f"{', ' if number else ''}{each.code!a}: [".encode())
            for at, line in enumerate(lines):
                digest.update(f"{', ' if at else ''}{line.text!a}".encode())
            digest.update(b"]")
        digest.update(b"}, " + ascii(rest).removeprefix("(").encode())
        return digest.hexdigest()

    def announce(self, epochs: float, context: int) -> None:
        """Logs the size of the data, and warns of set-ups that cannot work well."""
        counts = ", ".join(f"{each} {len(lines):,}" for each, lines in sorted(self.texts.items()))
        log.info(f"sentences: {counts}; {plural(len(set(self.directions)), 'direction')}")
        if self.config.model.init == "random" and not self.config.cold.trains:
            log.warning('model.init is "random" and there is no cold start, so the model cannot translate at all')
        if not self.cases:
            log.warning("without data.valid nothing shows whether a round helps or harms, and no best model is kept")

    def _sentence(self, number: int) -> Sentence:
        """The run's sentence with that number, counted from 0 over all rounds."""
        seed, (turn, place) = self.config.train.seed, divmod(number, len(self.directions))
        direction, sources = self.directions[place], [each.source for each in self.directions]
        lines, language = self.texts[direction.source], direction.source
        epoch, at = divmod(turn * sources.count(language) + sources[:place].count(language), len(lines))
        if self.config.data.shuffle:
            if self._orders.get(language, (-1,))[0] != epoch:
                self._orders[language] = epoch, permutation(len(lines), seed, "sentences", language.code, epoch)
            at = self._orders[language][1][at]
        origin, text = lines[at]
        with blame(origin):
            prompt = self.reader.renderer.prompt(self.wording.start(TranslationRequest(text, direction)))
        sequence = TokenSequence.completing(prompt, [])
        return Sentence((sequence,), origin, text=text, direction=direction, seed=derive_seed(seed, "tree", number))

    def _cold_start(self, trained: list[Direction]) -> RowDataset:
        """The cold start's dataset. The directions that it has examples of are added to `trained`."""
        settings = self.config.cold
        with blame("cold.directions"):
            wanted = list(dict.fromkeys(directions(settings.directions, self.languages)))
        found: set[Direction] = set()

        def rows(name: str) -> Iterator[tuple[str, FileRow]]:
            parallel = corpus.parallel(name, self.languages, settings.max_rows, self.config.data.encoding)
            for number, row in enumerate(parallel):
                if not isinstance(row, corpus.ParallelRow):
                    yield row[0], _for_sft(*row)
                    continue
                for each in filter(row.has, wanted):
                    found.add(each)
                    seed = derive_seed(self.config.train.seed, "cold", number, str(each))
                    worded = self.wording.row(row.texts[each.source], each, seed, completion=row.texts[each.target])
                    yield row.origin, FileRow(worded, {})

        config, converter = self.config.sft(), self.reader.converter(self.reader.supervised, "supervised")
        data = made_dataset(config.data, converter, [(name, partial(rows, name)) for name in settings.data])
        trained += found
        return RowDataset(config, data)


def _for_sft(place: str, row: FileRow) -> FileRow:
    """A cold start's row that has no translations, as `sft` reads it. Trans-Zero's say context for instruction."""
    if not row.keys() & {"messages", "conversations", "prompt", "instruction", "context", "text"}:
        needed = f"{corpus.TRANSLATION_COLUMN}, or the columns of a row for sft"
        raise InputError(f"{place}: the row has {', '.join(row):.300}, but needs {needed}")
    if row.keys() & {"instruction", "prompt"}:
        return row
    return FileRow(rename(row, {"instruction": "context"}), row.written)
