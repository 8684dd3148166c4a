"""Translation with no search: greedy, and through a pivot language where the model cannot go directly."""

from collections.abc import Mapping

from drivetrain.recipes.selfplay.translation.faults import Detect, fault
from drivetrain.recipes.selfplay.translation.languages import Direction, Language
from drivetrain.recipes.selfplay.translation.prompts import Draft, Translate, TranslationRequest
from drivetrain.recipes.selfplay.translation.tree import Node, Tree

Bridges = Mapping[Direction, Language]
"""The language to go through, for each direction that is not translated directly."""


def bridged(translate: Translate, requests: list[TranslationRequest], bridges: Bridges) -> list[Draft]:
    """Each request's translation. A text's requests share its translation into the bridge language."""
    firsts = []
    for request in requests:
        source, target = request.direction
        firsts.append(TranslationRequest(request.text, Direction(source, bridges.get(request.direction, target))))
    return translate_on(translate, firsts, [request.direction.target for request in requests])


def translate_on(translate: Translate, requests: list[TranslationRequest], targets: list[Language]) -> list[Draft]:
    """Each request's result in its target language. Those in a bridge language are translated on in a second batch.

    A result that was cut off is returned as it is, so that it counts as faulty.
    """
    halfway, lasts = translate(requests), []
    for request, target in zip(requests, targets, strict=True):
        draft, reached = halfway[request], request.direction.target
        is_last = reached == target or not draft.stopped
        lasts.append(request if is_last else TranslationRequest(draft.text, Direction(reached, target)))
    drafts = translate(lasts)
    return [drafts[request] for request in lasts]


def add_only_candidates(trees: list[Tree], translate: Translate, bridges: Bridges, detect: Detect) -> None:
    """Gives each tree one candidate, which is checked for faults and not scored."""
    drafts = bridged(translate, [tree.request() for tree in trees], bridges)
    for tree, draft in zip(trees, drafts, strict=True):
        how = "bridge" if tree.direction in bridges else "greedy"
        tree.add(Node(draft.text, how, fault=fault(draft, tree.text, tree.direction, detect))).back_propagate(0.0)
