"""A metric by its name. It stays in memory, remembers its scores, and shares its work among the ranks."""

import math
from collections.abc import Iterable, Mapping

import torch

from drivetrain.activity import phase
from drivetrain.errors import InputError, SaveAndAbort, blame
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.selfplay.scorers.bleurt import Bleurt
from drivetrain.recipes.selfplay.scorers.comet import Comet
from drivetrain.recipes.selfplay.scorers.embedding import EmbeddingMetric
from drivetrain.recipes.selfplay.scorers.lexical import sentence_bleu, sentence_chrf
from drivetrain.recipes.selfplay.scorers.metric import Metric, Triple
from drivetrain.recipes.selfplay.search_config import SCORERS

TextPairs = Iterable[tuple[str, str]]


class Scorer:
    """A metric named as in `search.scorer`, with a cache of its scores. All ranks must call it together."""

    def __init__(self, name: str, mesh: Mesh, dtype: torch.dtype) -> None:
        self.name, self.world = name, mesh.world
        with blame(f"the scorer {name}"), phase("loading"):
            self.metric = _load(name, mesh.device, dtype)
        self._cache: dict[Triple, float] = {}

    @phase("the scorer")
    def __call__(self, triples: list[Triple]) -> list[float]:
        """Scores the triples. Each rank takes a run of neighbours, as those have texts in common."""
        new = [triple for triple in dict.fromkeys(triples) if triple not in self._cache]
        share = math.ceil(len(new) / self.world.size)
        mine = new[self.world.rank * share :][:share]
        scores = [score for theirs in self.world.all_gather_object(self.metric(mine)) for score in theirs]
        for triple, score in zip(new, scores, strict=True):
            if not math.isfinite(score):
                raise SaveAndAbort(f"the scorer {self.name} gave {score} for {triple.translation!r:.80}")
            self._cache[triple] = score
        return [self._cache[triple] for triple in triples]

    def consistency(self, pairs: TextPairs, languages: Mapping[str, str]) -> dict[tuple[str, str], float]:
        """The mean of scoring each text against the other. `languages` has that of each pair's first text."""
        listed = list(dict.fromkeys(pairs))
        scores = self([Triple(x, y, x, languages[a]) for a, b in listed for x, y in ((a, b), (b, a))])
        return {pair: (one + other) / 2 for pair, one, other in zip(listed, scores[::2], scores[1::2], strict=True)}

    def adequacy(self, pairs: TextPairs) -> dict[tuple[str, str], float]:
        """Scores each translation against its source."""
        listed = list(dict.fromkeys(pairs))
        return dict(zip(listed, self([Triple(source, text, source) for source, text in listed]), strict=True))

    def forget(self) -> None:
        """Empties the caches."""
        self._cache = {}
        if isinstance(self.metric, EmbeddingMetric):
            self.metric.forget()


def _load(name: str, device: torch.device, dtype: torch.dtype) -> Metric:
    """The metric for `KIND` or `KIND:MODEL`."""
    kind, _, model = name.partition(":")
    model = model or SCORERS[kind] or ""
    if not model:
        return sentence_chrf if kind == "chrf" else sentence_bleu
    if kind in ("embedding", "bleurt"):
        return (EmbeddingMetric if kind == "embedding" else Bleurt)(model, device, dtype)
    metric = Comet(model, device, dtype)
    if metric.needs_reference != (kind == "comet"):
        raise InputError(f"this checkpoint is of the kind {'comet' if metric.needs_reference else 'cometkiwi'}")
    return metric
