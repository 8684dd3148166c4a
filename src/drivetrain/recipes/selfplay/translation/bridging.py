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

    def first(request: TranslationRequest) -> TranslationRequest:
        source, target = request.direction
        return TranslationRequest(request.text, Direction(source, bridges.get(request.direction, target)))

    halfway = translate(map(first, requests))

    def last(request: TranslationRequest) -> TranslationRequest:
        draft = halfway[first(request)]
        if request.direction not in bridges or not draft.stopped:
            return first(request)
        return TranslationRequest(draft.text, Direction(bridges[request.direction], request.direction.target))

    drafts = translate(map(last, requests))
    return [drafts[last(request)] for request in requests]


def add_only_candidates(trees: list[Tree], translate: Translate, bridges: Bridges, detect: Detect) -> None:
    """Gives each tree one candidate, which is checked for faults and not scored."""
    drafts = bridged(translate, [tree.request() for tree in trees], bridges)
    for tree, draft in zip(trees, drafts, strict=True):
        how = "bridge" if tree.direction in bridges else "greedy"
        tree.add(Node(draft.text, how, fault=fault(draft, tree.text, tree.direction, detect))).back_propagate(0.0)
