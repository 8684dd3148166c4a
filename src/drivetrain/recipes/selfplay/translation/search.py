"""Genetic Monte Carlo tree search. All trees take each stage together, so that every call is one large batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from drivetrain.recipes.selfplay.scorers.lexical import chrf
from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.faults import WRONG_LANGUAGE, Detect, fault
from drivetrain.recipes.selfplay.translation.languages import ENGLISH, Direction, Language
from drivetrain.recipes.selfplay.translation.prompts import Draft, TranslationRequest
from drivetrain.recipes.selfplay.translation.tree import Node, Tree
from drivetrain.seeds import derive_seed

Translate = Callable[[Iterable[TranslationRequest]], dict[TranslationRequest, Draft]]
Compare = Callable[[Iterable[tuple[str, str]]], dict[tuple[str, str], float]]
Grown = list[tuple[Tree, Node]]

_GRID = 2**26  # rewards on it add up exactly, so that rounding never breaks a tie between utilities


class SearchPlan(NamedTuple):
    """How a new node gets its text."""

    tree: Tree
    how: str
    parent: Node
    ask: TranslationRequest  # if it is into a bridge language, its result is translated onward
    rival: TranslationRequest | None = None  # replaces it if the result is likelier


@dataclass(frozen=True)
class Searcher:
    settings: TreeSearchConfig
    samples: int
    languages: list[Language]
    translate: Translate
    consistency: Callable[[Iterable[tuple[str, str]], Mapping[str, str]], dict[tuple[str, str], float]]
    """It also gets the language of each pair's first text."""
    """Of two texts in one language, and the same in either order."""
    adequacy: Compare
    """Of a source and its translation."""
    detect: Detect

    def grow(self, trees: list[Tree]) -> None:
        settings = self.settings
        for tree in trees:
            tree.has_language = self.detect(tree.text) is not None
        self._add([plan for tree in trees for plan in self._first(tree)], settings.depth * settings.simulate_first)
        for expansion in range(settings.expansions):
            self._add([self._expansion(tree, expansion) for tree in trees], settings.depth)
        for tree in trees:  # early nodes had few others to agree with
            for node in tree.nodes:
                node.reward = self._reward(tree, node)

    def _first(self, tree: Tree) -> list[SearchPlan]:
        plans = [
            SearchPlan(tree, "greedy", tree.root, TranslationRequest(tree.text, tree.direction))
        ] * self.settings.greedy
        for number in range(self.samples):
            ask = TranslationRequest(tree.text, tree.direction, derive_seed(tree.seed, "sample", number))
            plans.append(SearchPlan(tree, "sample", tree.root, ask))
        return plans + [self._bridged(tree, tree.root, number) for number in range(self.settings.bridged)]

    def _expansion(self, tree: Tree, expansion: int) -> SearchPlan:
        node, seed = tree.select(self.settings.selection), derive_seed(tree.seed, "expansion", expansion)
        if not self._usable(node):
            if self.settings.bridged:
                return self._bridged(tree, node, self.settings.bridged + expansion)
            return SearchPlan(tree, "sample", node, TranslationRequest(tree.text, tree.direction, seed))
        best = tree.best([each for each in tree.nodes if self._usable(each)])
        if node is best or not expansion:
            return SearchPlan(tree, "mutate", node, TranslationRequest(node.recon or tree.text, tree.direction, seed))
        ask = TranslationRequest(tree.text, tree.direction, None, ((node.recon, node.text), (best.recon, best.text)))
        return SearchPlan(
            tree, "merge", node, ask, ask._replace(examples=()) if self.settings.merge == "likelier" else None
        )

    def _bridged(self, tree: Tree, parent: Node, number: int) -> SearchPlan:
        """Every other one goes through English, which models know best. The first through each bridge is plain."""
        others = sorted(self._bridges(tree), key=lambda each: (each != ENGLISH, derive_seed(tree.seed, each.code)))
        route = [
            others[1 + at // 2 % (len(others) - 1)] if at % 2 and others[1:] else others[0] for at in range(number + 1)
        ]
        seed = derive_seed(tree.seed, "bridge", number) if route[-1] in route[:-1] else None
        return SearchPlan(
            tree, "bridge", parent, TranslationRequest(tree.text, Direction(tree.direction.source, route[-1]), seed)
        )

    def _bridges(self, tree: Tree) -> list[Language]:
        return [each for each in self.languages if each not in tree.direction]

    def _add(self, plans: list[SearchPlan], depth: int) -> None:
        grown = [(plan.tree, plan.tree.add(node)) for plan, node in zip(plans, self._written(plans), strict=True)]
        usable = [(tree, node) for tree, node in grown if self._usable(node)]
        round_trip, direct, _ = self.settings.weights
        if round_trip or self.settings.expansions:
            for (_, node), (score, recon) in zip(usable, self._simulate(usable, depth * bool(round_trip)), strict=True):
                node.merit, node.recon = round_trip * score, recon
        if direct:
            scores = self.adequacy((tree.text, node.text) for tree, node in usable)
            for tree, node in usable:
                node.merit += direct * scores[tree.text, node.text]
        for tree, node in grown:
            node.back_propagate(self._reward(tree, node))

    def _written(self, plans: list[SearchPlan]) -> list[Node]:
        drafts = self.translate(ask for plan in plans for ask in (plan.ask, plan.rival) if ask)

        def onward(plan: SearchPlan) -> TranslationRequest:
            if plan.how != "bridge" or not drafts[plan.ask].stopped:
                return max(filter(None, (plan.ask, plan.rival)), key=lambda ask: drafts[ask].logprob)
            return TranslationRequest(
                drafts[plan.ask].text, Direction(plan.ask.direction.target, plan.tree.direction.target)
            )

        asks = [onward(plan) for plan in plans]
        final = self.translate(asks)
        return [
            Node(final[ask].text, plan.how, plan.parent, self._fault(plan.tree, final[ask]))
            for plan, ask in zip(plans, asks, strict=True)
        ]

    def _fault(self, tree: Tree, draft: Draft) -> str | None:
        if self.settings.faults == "reject":
            return fault(draft, tree.text, tree.direction, self.detect)
        return None if self.detect(draft.text) == tree.direction.target.iso else WRONG_LANGUAGE

    def _usable(self, node: Node) -> bool:
        return not node.fault or self.settings.faults == "halve"

    def _reward(self, tree: Tree, node: Node) -> float:
        if not self._usable(node):
            return 0.0
        others = [each.text for each in tree.nodes if each is not node and self._usable(each)]
        agreement = fmean(chrf(node.text, text) for text in others) if others and self.settings.agreement else 0
        reward = (node.merit + self.settings.agreement * agreement) / sum(self.settings.weights)
        return round(reward * _GRID) / _GRID

    def _simulate(self, grown: Grown, depth: int) -> list[tuple[float, str]]:
        """How well each node's meaning survives its round trips, and the best text that came back."""
        backs = [TranslationRequest(node.text, tree.direction.back) for tree, node in grown]
        if not depth:
            drafts = self.translate(backs)
            scores = self.consistency(
                ((tree.text, drafts[ask].text) for (tree, _), ask in zip(grown, backs, strict=True)),
                {tree.text: tree.direction.source.iso for tree, _ in grown},
            )
            return [
                (scores[t.text, drafts[ask].text], drafts[ask].text) for (t, _), ask in zip(grown, backs, strict=True)
            ]

        ends, wanted = [Counter([node.text]) for _, node in grown], backs if self.settings.free else []
        for level in range(depth):
            ends = self._round_trips(grown, ends, level, [] if level else wanted)
        drafts = self.translate(wanted)
        anchors = [(t.text, *([drafts[a].text] if a in drafts else [])) for (t, _), a in zip(grown, backs, strict=True)]
        found = self.consistency(
            ((a, text) for some, end in zip(anchors, ends, strict=True) for a in some for text in end),
            {a: tree.direction.source.iso for (tree, _), some in zip(grown, anchors, strict=True) for a in some},
        )
        scores = {pair: score * (score >= self.settings.floor) for pair, score in found.items()}
        return [
            (
                max(fmean([scores[anchor, text] for text in end], list(end.values())) for anchor in some),
                max(end, key=lambda text: sum(scores[anchor, text] for anchor in some)),
            )
            for some, end in zip(anchors, ends, strict=True)
        ]

    def _round_trips(
        self, grown: Grown, starts: list[Counter[str]], level: int, along: list[TranslationRequest]
    ) -> list[Counter[str]]:
        """Takes each text through the drawn bridges to the source language. Equal trips are made once, and counted.

        Those `along` join the first batch, so that the translator knows them afterwards.
        """
        trips = []
        for index, ((tree, node), texts) in enumerate(zip(grown, starts, strict=True)):
            bridges, (source, target) = self._bridges(tree), tree.direction
            draws = (derive_seed(tree.seed, node.text, level, draw) for draw in range(self.settings.width))
            for bridge, times in Counter(bridges[draw % len(bridges)] for draw in draws).items():
                out, home = Direction(source if level else target, bridge), Direction(bridge, source)
                trips += [(index, TranslationRequest(text, out), home, times * count) for text, count in texts.items()]
        halfway = self.translate([*(ask for _, ask, _, _ in trips), *along])
        back = self.translate(TranslationRequest(halfway[ask].text, home) for _, ask, home, _ in trips)
        ends = [Counter[str]() for _ in grown]
        for index, ask, home, count in trips:
            ends[index][back[TranslationRequest(halfway[ask].text, home)].text] += count
        return ends
