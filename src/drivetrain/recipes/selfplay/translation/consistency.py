"""Scores of a model's translations that need no reference."""

from collections import defaultdict
from statistics import fmean

from sacrebleu.metrics import CHRF

from drivetrain.recipes.selfplay.translation.bridging import Bridges, bridged
from drivetrain.recipes.selfplay.translation.faults import Detect, fault
from drivetrain.recipes.selfplay.translation.languages import Direction
from drivetrain.recipes.selfplay.translation.prompts import Draft, Translate, TranslationRequest


def consistency(
    requests: list[TranslationRequest], translate: Translate, bridges: Bridges, detect: Detect
) -> dict[str, float]:
    """`round_trip` and, if any direction has a bridge, `agreement`. Each is a mean over directions, out of 100.

    The first is the chrF of a sentence after its translation there and back, and the second that of the direct
    translation against the bridged one. A faulty translation counts as empty, or copying the source would score best.
    """

    def sound(draft: Draft, request: TranslationRequest) -> str:
        return "" if fault(draft, request.text, request.direction, detect) else draft.text

    there = {request: sound(draft, request) for request, draft in translate(requests).items()}
    backs = [TranslationRequest(there[request], request.direction.back) for request in requests]
    back = translate(backs)
    trips = [(each.direction, back[home].text, each.text) for each, home in zip(requests, backs, strict=True)]
    scores = {"round_trip": _mean_chrf(trips)}
    if indirect := [request for request in requests if request.direction in bridges]:
        drafts = zip(indirect, bridged(translate, indirect, bridges), strict=True)
        scores["agreement"] = _mean_chrf([(each.direction, there[each], draft.text) for each, draft in drafts])
    return scores


def _mean_chrf(lines: list[tuple[Direction, str, str]]) -> float:
    """The mean of each direction's corpus chrF. A line has its direction, a text and that text's reference."""
    texts, references = defaultdict[Direction, list[str]](list), defaultdict[Direction, list[str]](list)
    for direction, text, reference in lines:
        texts[direction].append(text)
        references[direction].append(reference)
    return fmean(CHRF().corpus_score(texts[each], [references[each]]).score for each in texts)
