"""Self-play's data: the sentences of each round, those that it is scored on, and the cold start's examples."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from statistics import fmean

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
from drivetrain.recipes.selfplay.translation.languages import (
    ENGLISH,
    Direction,
    Language,
    directions,
    language,
    languages,
)
from drivetrain.recipes.selfplay.translation.prompts import RECORD, PromptFormat, TranslationRequest
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import BatchSource, RowDataset


@dataclass(frozen=True, eq=False, kw_only=True)
class Sentence(Example):
    """A sentence that gets a tree in each of its directions. Its one sequence is a plain prompt, for `inspect`."""

    text: str
    directions: tuple[Direction, ...]
    seed: int


class SelfplayDataset(BatchSource):
    """Self-play's batch source, whose batches are the sentences of a round.

    The directions' sources take turns. Each language's sentences come in a seeded order, which is new in each epoch.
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
        self.cold, known = self._cold_start()
        self.cases = cases(valid, sorted([*trained, *known]), "data.valid") if data.valid else []
        for case in self.cases:
            with blame(valid[case.row].origin):
                self.wording.check(case.request, source)
        self.pivot = self._pivot(known)
        new = [each for each in self.directions if each not in known]
        self.bridges = {each: self.pivot for each in new if self.pivot and self.pivot not in each}
        """The language to go through, for each direction that the cold start has not taught."""

        sources = {each.source for each in self.directions}
        share = math.ceil(data.held_out / len(sources))
        self._held = {each: min(share, len(self.texts[each]) // 10) for each in sources}
        self.held_out = [request for each in sorted(set(self.directions)) for request in self._held_out(each)]
        self.valid, self.test = [Example(())] * bool(self.cases or self.held_out), list[Example]()

        self.trees_per_sentence = fmean(len(self._directions(each)) for each in self.directions)
        self.epoch_size = sum(len(self.texts[each]) - self._held[each] for each in sources)
        self.batches_per_epoch = self.epoch_size / config.selfplay.sentences
        self._order = lru_cache(len(sources))(permutation)  # keeps each language's for its current epoch

    def batch(self, number: int) -> list[Example]:
        """The sentences of a round, counted from 1."""
        size = self.config.selfplay.sentences
        return [self._sentence(at) for at in range((number - 1) * size, number * size)]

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
        if not self.valid:
            log.warning(
                "with no data.valid and no sentence held out, nothing shows whether a round helps or harms, and no "
                "best model is kept"
            )

    def _sentence(self, number: int) -> Sentence:
        """The run's sentence with that number, counted from 0 over all rounds."""
        seed, (turn, place) = self.config.train.seed, divmod(number, len(self.directions))
        direction, sources = self.directions[place], [each.source for each in self.directions]
        source, lines, held = direction.source, self.texts[direction.source], self._held[direction.source]
        epoch, at = divmod(turn * sources.count(source) + sources[:place].count(source), len(lines) - held)
        if self.config.data.shuffle:
            at = self._order(len(lines) - held, seed, "sentences", source.code, epoch)[at]
        if held:  # it steps over the held-out lines before it
            at += min(at // (len(lines) // held - 1), held)
        origin, text = lines[at]
        with blame(origin):
            prompt = self.reader.renderer.prompt(self.wording.start(TranslationRequest(text, direction)))
        sequence, seed = TokenSequence.completing(prompt, []), derive_seed(seed, "tree", number)
        return Sentence((sequence,), origin, text=text, directions=self._directions(direction), seed=seed)

    def _directions(self, turn: Direction) -> tuple[Direction, ...]:
        """The directions of a sentence that is taken in this one's turn."""
        if self.config.selfplay.targets == "one":
            return (turn,)
        return tuple(sorted({each for each in self.directions if each.source == turn.source}))

    def _held_out(self, direction: Direction) -> list[TranslationRequest]:
        """The requests for a source's held-out lines. They are evenly spaced, so every seed has the same."""
        lines, held = self.texts[direction.source], self._held[direction.source]
        places = [(number + 1) * (len(lines) // held) - 1 for number in range(held)]
        return [TranslationRequest(lines[at].text, direction) for at in places]

    def _pivot(self, known: set[Direction]) -> Language | None:
        """`selfplay.pivot`, or the language in most of the known directions, or English if the run has that."""
        if code := self.config.selfplay.pivot:
            with blame("selfplay.pivot"):
                if (pivot := language(code)) not in self.languages:
                    raise InputError(f"{pivot} is not among the run's languages; add it to translation.languages")
            return pivot
        counts = Counter(side for each in known for side in each)
        among = [each for each in self.languages if counts[each] or each == ENGLISH]
        return max(among, key=lambda each: (counts[each], each == ENGLISH), default=None)

    def _cold_start(self) -> tuple[RowDataset | None, set[Direction]]:
        """The cold start's dataset, and the directions that it has examples of."""
        settings = self.config.cold
        if not settings.data:
            return None, set()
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
        return RowDataset(config, data), found


def _for_sft(place: str, row: FileRow) -> FileRow:
    """A cold start's row that has no translations, as `sft` reads it. Trans-Zero's say context for instruction."""
    if not row.keys() & {"messages", "conversations", "prompt", "instruction", "context", "text"}:
        needed = f"{corpus.TRANSLATION_COLUMN}, or the columns of a row for sft"
        raise InputError(f"{place}: the row has {', '.join(row):.300}, but needs {needed}")
    if row.keys() & {"instruction", "prompt"}:
        return row
    return FileRow(rename(row, {"instruction": "context"}), row.written)
