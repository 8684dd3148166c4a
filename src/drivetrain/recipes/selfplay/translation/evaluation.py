"""Scores translations by direction and by group of directions, and compares two sets of them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.scorers.lexical import bleu_tokenizer
from drivetrain.recipes.selfplay.scorers.metric import Metric, Triple
from drivetrain.recipes.selfplay.translation.corpus import ParallelRow
from drivetrain.recipes.selfplay.translation.faults import Detect, off_target
from drivetrain.recipes.selfplay.translation.languages import Direction
from drivetrain.recipes.selfplay.translation.prompts import TranslationRequest

RESAMPLES = 1000
GROUPS = ("en-x", "x-en", "x-x", "all")
_SENTENCE = {"chrf": "sentence_chrf", "bleu": "sentence_bleu"}  # their means are not the corpus scores


ScoreTable = dict[str, dict[str, float]]
"""By direction or group, and then by metric. All are out of 100."""


class EvalCase(NamedTuple):
    """One sentence to translate in one direction, with its reference and the number of its row."""

    row: int
    direction: Direction
    source: str
    reference: str

    @property
    def request(self) -> TranslationRequest:
        return TranslationRequest(self.source, self.direction)


def cases(rows: list[ParallelRow], directions: list[Direction], name: str) -> list[EvalCase]:
    """The sentences to translate in each direction. `name` is the data's, for the error if a direction has none."""
    found: list[EvalCase] = []
    for each in dict.fromkeys(directions):
        source, target = each
        if not any(row.has(each) for row in rows):
            raise InputError(f"{name} has no sentence in both {source} and {target}, so {each} cannot be scored")
        found += [EvalCase(at, each, r.texts[source], r.texts[target]) for at, r in enumerate(rows) if r.has(each)]
    return found


class _Statistics(NamedTuple):
    """A metric's sufficient statistics for each line, and the function from their sums to the corpus score.

    A bootstrap resample then needs only other weights on the lines.
    """

    rows: list[int]
    counts: np.ndarray  # [lines, statistics]
    score: Callable[[list[Any]], float]

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """The corpus score under each row of weights, which are [resamples, rows]."""
        return np.array([self.score(sums) for sums in (weights[:, self.rows] @ self.counts).tolist()])


class Scores:
    """The scores of one model's translations of some cases."""

    def __init__(self, cases: list[EvalCase], texts: list[str], detect: Detect, scorers: dict[str, Metric]) -> None:
        self.rows = max(case.row for case in cases) + 1
        self.signatures: dict[str, list[str]] = {}
        """sacreBLEU's, each with its directions."""
        self._statistics: dict[Direction, dict[str, _Statistics]] = {}
        by_direction: dict[Direction, list[tuple[int, Triple]]] = {}
        for case, text in zip(cases, texts, strict=True):
            triple = Triple(case.source, text, case.reference, case.direction.target.iso)
            by_direction.setdefault(case.direction, []).append((case.row, triple))
        for direction, lines in by_direction.items():
            rows, triples = [row for row, _ in lines], [triple for _, triple in lines]
            bleu = BLEU(tokenize=bleu_tokenizer(direction.target.iso), force=True)
            self._statistics[direction] = found = {}
            for key, name, metric in (("chrf", "chrF2", CHRF()), ("bleu", "BLEU", bleu)):
                found[key] = _corpus(rows, metric, triples)
                self.signatures.setdefault(f"{name}|{metric.get_signature()}", []).append(str(direction))
            found |= {_SENTENCE.get(name, name): _mean(rows, scorer(triples)) for name, scorer in scorers.items()}
            wrong = [float(off_target(each.translation, each.source, direction, detect)) for each in triples]
            found["off_target"] = _mean(rows, wrong)

    def table(self) -> ScoreTable:
        """The corpus scores."""
        found = self._resampled(np.ones((1, self.rows)))
        return {name: {metric: float(value[0]) for metric, value in each.items()} for name, each in found.items()}

    def intervals(self, other: "Scores", seed: int) -> dict[str, dict[str, tuple[float, float]]]:
        """Paired bootstrap 95% intervals of the lead over `other`. Rows are drawn whole, as directions share them."""
        draws = np.random.default_rng(seed).multinomial(self.rows, np.full(self.rows, 1 / self.rows), RESAMPLES)
        ours, theirs = self._resampled(draws), other._resampled(draws)
        return {
            name: {key: tuple(np.percentile(each[key] - theirs[name][key], [2.5, 97.5]).tolist()) for key in each}
            for name, each in ours.items()
        }

    def _resampled(self, weights: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        """The table under each row of weights."""
        found = {d: {key: stats.scores(weights) for key, stats in each.items()} for d, each in self._statistics.items()}
        return {str(direction): each for direction, each in found.items()} | dict(_grouped(found))


def _corpus(rows: list[int], metric: BLEU | CHRF, triples: list[Triple]) -> _Statistics:
    """A corpus metric's statistics, by the two halves of sacreBLEU's `corpus_score` that its own bootstrap uses."""
    counts = metric._extract_corpus_statistics([t.translation for t in triples], [[t.reference for t in triples]])
    return _Statistics(rows, np.array(counts, float), lambda sums: metric._compute_score_from_stats(sums).score)


def _mean(rows: list[int], values: list[float]) -> _Statistics:
    """The statistics of a metric that is a mean over lines."""
    return _Statistics(rows, np.array([[value, 1] for value in values]), lambda sums: 100 * sums[0] / max(sums[1], 1))


def _grouped(found: dict[Direction, dict[str, np.ndarray]]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """The mean scores of each group of directions that has any."""
    for group in GROUPS:
        if members := [each for direction, each in found.items() if group in (direction.group, "all")]:
            yield group, {metric: np.mean([each[metric] for each in members], 0) for metric in members[0]}
