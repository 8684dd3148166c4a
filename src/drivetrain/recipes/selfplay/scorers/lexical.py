"""Scores from the words and characters that two texts share."""

import functools
import operator
from collections import Counter

from sacrebleu.metrics.bleu import BLEU

from drivetrain.recipes.selfplay.scorers.metric import Triple

_ORDERS, _BETA = 6, 2
_UNSPACED = {"zho": "zh", "jpn": "char", "tha": "char"}


@functools.lru_cache(1024)
def _ngrams(text: str) -> list[frozenset[object]]:
    """A text's character n-grams, by order. A repeat is numbered, so that intersecting sets counts clipped matches."""
    text, orders = "".join(text.split()), []
    grams = list(text)
    for order in range(1, _ORDERS + 1):
        counts = Counter(grams)
        repeats = [(gram, number) for gram, count in counts.items() if count > 1 for number in range(1, count)]
        orders.append(frozenset[object](counts).union(repeats))
        grams = list(map(operator.add, grams, text[order:]))
    return orders


def chrf(translation: str, reference: str) -> float:
    """sacreBLEU's sentence chrF, from 0 to 1. A search compares each text with many, so its n-grams are kept."""
    by_order = zip(_ngrams(translation), _ngrams(reference), strict=True)
    orders = [(len(said & wanted), len(said), len(wanted)) for said, wanted in by_order if said and wanted]
    if not any(shared for shared, _, _ in orders):
        return 0.0
    precision = sum(shared / said for shared, said, _ in orders) / len(orders)
    recall = sum(shared / wanted for shared, _, wanted in orders) / len(orders)
    return (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall)


def sentence_chrf(triples: list[Triple]) -> list[float]:
    return [chrf(each.translation, each.reference) for each in triples]


def bleu_tokenizer(language: str) -> str:
    """The name of sacreBLEU's tokenizer for an ISO 639-3 code."""
    return _UNSPACED.get(language, "13a")


def sentence_bleu(triples: list[Triple]) -> list[float]:
    """sacreBLEU's sentence BLEU, from 0 to 1, with the tokenizer that suits each translation's language."""
    bleu = functools.cache(lambda language: BLEU(effective_order=True, tokenize=bleu_tokenizer(language)))
    return [bleu(each.language).sentence_score(each.translation, [each.reference]).score / 100 for each in triples]
