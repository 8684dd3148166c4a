"""From a finished tree to its best translation and its preferences."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.tree import Node, Tree

TreeRecord = dict[str, Any]
"""A tree as it is saved and shown."""


class Candidate(NamedTuple):
    """A distinct text of a tree, with its merged value. It is faulty if all of its nodes are."""

    text: str
    value: float
    faulty: bool


class PreferencePair(NamedTuple):
    """Two translations, and the probability that the chosen one is the better."""

    chosen: str
    rejected: str
    win_rate: float


def best_text(tree: Tree, settings: TreeSearchConfig) -> str | None:
    """The best translation, and of equals the first. None if every candidate is ruled out."""
    found = [each for each in _merged(tree.nodes, settings, halved=False) if _may_win(each, settings)]
    return max(found, key=lambda each: each.value).text if found else None


def pairs(tree: Tree, settings: TreeSearchConfig) -> list[PreferencePair]:
    """A tree's preference pairs, by the rule of `search.pairs`."""
    nodes = tree.depth_first(last_child_first=True) if settings.pairs == "scan" else tree.level_order()
    listed = _merged(nodes, settings, halved=settings.faults == "halve" and tree.has_language)
    if settings.pairs == "best":
        found = _best_and_worst(listed, settings)
    else:
        found = (_sorting if settings.pairs == "sort" else _scanning)(listed, tree.root.utility)
    rated = (PreferencePair(a.text, b.text, _win_rate(a.value - b.value)) for a, b in found if _may_win(a, settings))
    return list(dict.fromkeys(rated))


def record(tree: Tree, settings: TreeSearchConfig) -> TreeRecord:
    """A finished tree in the form in which it is saved."""
    places = {node: place for place, node in enumerate(tree.nodes)}
    kept = ("text", "how", "fault", "recon", "reward", "utility", "visits")
    nodes = [{"parent": n.parent and places.get(n.parent)} | {key: getattr(n, key) for key in kept} for n in places]
    return {
        "source": tree.direction.source.code,
        "target": tree.direction.target.code,
        "text": tree.text,
        "utility": tree.root.utility,
        "best": best_text(tree, settings),
        "nodes": nodes,
        "pairs": [pair._asdict() for pair in pairs(tree, settings)],
    }


def _win_rate(lead: float) -> float:
    """The sigmoid of a lead, without the last digits, which depend on how a neural scorer's work was batched."""
    return round(1 / (1 + math.exp(-lead)), 4)


def _may_win(candidate: Candidate, settings: TreeSearchConfig) -> bool:
    return not candidate.faulty or settings.faults == "halve"


def _merged(nodes: Iterable[Node], settings: TreeSearchConfig, halved: bool) -> list[Candidate]:
    """The nodes as candidates.

    Equal texts count as one, in the place of the first. A rejected one is worth nothing, whatever grew from it.
    """
    values: dict[str, list[float]] = {}
    faulty: dict[str, bool] = {}
    faulty_share = 0 if settings.faults == "reject" else 0.5 if halved else 1
    for node in nodes:
        value = node.reward if settings.rank_by == "reward" else node.utility
        values.setdefault(node.text, []).append(faulty_share * value if node.fault else value)
        faulty[node.text] = faulty.get(node.text, True) and bool(node.fault)
    merge = math.fsum if settings.duplicates == "sum" else fmean
    return [Candidate(text, merge(each), faulty[text]) for text, each in values.items()]


def _best_and_worst(listed: list[Candidate], settings: TreeSearchConfig) -> Iterator[tuple[Candidate, Candidate]]:
    """The one pair of the best and the worst, unless they tie."""

    def rank(each: Candidate) -> tuple[bool, float]:
        return _may_win(each, settings), each.value

    best, worst = max(listed, key=rank), min(listed, key=rank)
    if rank(best) > rank(worst):
        yield best, worst


def _sorting(listed: list[Candidate], threshold: float) -> Iterator[tuple[Candidate, Candidate]]:
    """The Trans-Zero paper's pairs: the swaps of a selection sort whose winner is above the threshold."""
    for place in range(len(listed)):
        top = max(range(place, len(listed)), key=lambda index: listed[index].value)
        if top != place and listed[top].value > threshold:
            yield listed[top], listed[place]
        listed[place], listed[top] = listed[top], listed[place]


def _scanning(listed: list[Candidate], threshold: float) -> Iterator[tuple[Candidate, Candidate]]:
    """The pairs of Trans-Zero's code: each candidate loses to the next that beats both it and the threshold."""
    for place, loser in enumerate(listed):
        for later in range(place + 1, len(listed)):
            if listed[later].value > max(loser.value, threshold):
                if not listed[later].faulty:
                    yield listed[later], loser
                    break
                listed[place], listed[later] = listed[later], listed[place]
