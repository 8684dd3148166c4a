"""Scores translations by direction and by group of directions, and compares two sets of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sacrebleu.metrics.base import Metric
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.scorers.lexical import bleu_tokenizer
from drivetrain.recipes.selfplay.scorers.metric import Metric as Scorer
from drivetrain.recipes.selfplay.scorers.metric import Triple
from drivetrain.recipes.selfplay.translation.corpus import ParallelRow
from drivetrain.recipes.selfplay.translation.faults import Detect, off_target
from drivetrain.recipes.selfplay.translation.languages import Direction

RESAMPLES = 1000
GROUPS = ("en-x", "x-en", "x-x", "all")
_SENTENCE = {"chrf": "sentence_chrf", "bleu": "sentence_bleu"}  # their means are not the corpus scores


Table = dict[str, dict[str, float]]
"""By direction or group, and then by metric. All are out of 100."""


class Case(NamedTuple):
    row: int
    direction: Direction
    source: str
    reference: str


def cases(rows: list[ParallelRow], directions: list[Direction], name: str) -> list[Case]:
    found: list[Case] = []
    for each in dict.fromkeys(directions):
        held = [
            Case(at, each, row.texts[each.source], row.texts[each.target])
            for at, row in enumerate(rows)
            if row.has(each)
        ]
        if not held:
            raise InputError(
                f"{name} has no sentence in both {each.source} and {each.target}, so {each} cannot be scored"
            )
        found += held
    return found


@dataclass(frozen=True)
class _Tally:
    """A corpus score is a function of sums over lines, so a resample needs only other weights on them."""

    rows: list[int]
    counts: np.ndarray  # [lines, statistics]
    score: Callable[[list[float]], float]

    def scores(self, weights: np.ndarray) -> np.ndarray:
        return np.array([self.score(sums) for sums in (weights[:, self.rows] @ self.counts).tolist()])


class Scores:
    def __init__(self, held: list[Case], texts: list[str], detect: Detect, scorers: dict[str, Scorer]) -> None:
        self.rows = max(case.row for case in held) + 1
        self.signatures: dict[str, list[str]] = {}
        """sacreBLEU's, each with its directions."""
        self._tallies: dict[Direction, dict[str, _Tally]] = {}
        by_direction: dict[Direction, list[tuple[int, Triple]]] = {}
        for case, text in zip(held, texts, strict=True):
            triple = Triple(case.source, text, case.reference, case.direction.target.iso)
            by_direction.setdefault(case.direction, []).append((case.row, triple))
        for direction, lines in by_direction.items():
            rows, triples = [row for row, _ in lines], [triple for _, triple in lines]
            bleu = BLEU(tokenize=bleu_tokenizer(direction.target.iso), force=True)
            wrong = [float(off_target(each.translation, each.source, direction, detect)) for each in triples]
            self._tallies[direction] = {
                "chrf": self._corpus("chrF2", CHRF(), direction, rows, triples),
                "bleu": self._corpus("BLEU", bleu, direction, rows, triples),
                **{_SENTENCE.get(name, name): _mean(rows, scorer(triples)) for name, scorer in scorers.items()},
                "off_target": _mean(rows, wrong),
            }

    def table(self) -> Table:
        found = self._resampled(np.ones((1, self.rows)))
        return {name: {metric: float(value[0]) for metric, value in each.items()} for name, each in found.items()}

    def intervals(self, other: "Scores", seed: int) -> dict[str, dict[str, tuple[float, float]]]:
        """95% intervals of this one's lead. Rows are drawn whole, since the directions share their sentences."""
        draws = np.random.default_rng(seed).multinomial(self.rows, np.full(self.rows, 1 / self.rows), RESAMPLES)
        ours, theirs = self._resampled(draws), other._resampled(draws)
        return {
            name: {key: tuple(np.percentile(each[key] - theirs[name][key], [2.5, 97.5]).tolist()) for key in each}
            for name, each in ours.items()
        }

    def _resampled(self, weights: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        found = {d: {key: tally.scores(weights) for key, tally in each.items()} for d, each in self._tallies.items()}
        return {str(direction): each for direction, each in found.items()} | dict(_grouped(found))

    def _corpus(
        self, name: str, metric: Metric, direction: Direction, rows: list[int], triples: list[Triple]
    ) -> _Tally:
        """These are the two halves of sacreBLEU's `corpus_score`, which its own bootstrap uses too."""
        counts = metric._extract_corpus_statistics([t.translation for t in triples], [[t.reference for t in triples]])
        self.signatures.setdefault(f"{name}|{metric.get_signature()}", []).append(str(direction))
        return _Tally(rows, np.array(counts, float), lambda sums: metric._compute_score_from_stats(sums).score)


def _mean(rows: list[int], values: list[float]) -> _Tally:
    return _Tally(rows, np.array([[value, 1] for value in values]), lambda sums: 100 * sums[0] / max(sums[1], 1))


def _grouped(found: dict[Direction, dict[str, np.ndarray]]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    for group in GROUPS:
        if members := [each for direction, each in found.items() if group in (direction.group, "all")]:
            yield group, {metric: np.mean([each[metric] for each in members], 0) for metric in members[0]}
