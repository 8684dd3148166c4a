"""Genetic Monte Carlo tree search. All trees take each stage together, so that every call is one large batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from drivetrain.recipes.selfplay.scorers.lexical import chrf
from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.bridging import Bridges, translate_on
from drivetrain.recipes.selfplay.translation.faults import WRONG_LANGUAGE, Detect, fault
from drivetrain.recipes.selfplay.translation.languages import ENGLISH, Direction, Language
from drivetrain.recipes.selfplay.translation.prompts import Draft, Translate, TranslationRequest
from drivetrain.recipes.selfplay.translation.tree import Node, Tree
from drivetrain.seeds import derive_seed

Compare = Callable[[Iterable[tuple[str, str]]], dict[tuple[str, str], float]]
Grown = list[tuple[Tree, Node]]

_GRID = 2**26  # rewards on it add up exactly, so that rounding never breaks a tie between utilities


class SearchPlan(NamedTuple):
    """How a new node gets its text."""

    tree: Tree
    how: str
    parent: Node
    request: TranslationRequest  # if it is into a bridge language, its result is translated on
    rival: TranslationRequest | None = None  # replaces it if the result is likelier


@dataclass(frozen=True)
class Searcher:
    """Grows trees of translations, given functions that translate, compare texts and detect a language."""

    settings: TreeSearchConfig
    samples: int
    languages: list[Language]
    translate: Translate
    consistency: Callable[[Iterable[tuple[str, str]], Mapping[str, str]], dict[tuple[str, str], float]]
    """Scores two texts in one language, the same in either order. It also gets the language of each first text."""
    adequacy: Compare
    """Scores a translation against its source."""
    detect: Detect
    pivots: Bridges = field(default_factory=dict)
    """The first choice of a bridge, where that is not English."""

    def grow(self, trees: list[Tree]) -> None:
        """Runs the whole search on new trees: their first nodes, each expansion, and the final rewards."""
        settings = self.settings
        for tree in trees:
            tree.has_language = self.detect(tree.text) is not None
        first_depth = settings.depth if settings.simulate_first else 0
        self._expand([plan for tree in trees for plan in self._first_plans(tree)], first_depth)
        for expansion in range(settings.expansions):
            self._expand([self._next_plan(tree, expansion) for tree in trees], settings.depth)
        for tree in trees:  # early nodes had few others to agree with
            for node in tree.nodes:
                node.reward = self._reward(tree, node)

    def _first_plans(self, tree: Tree) -> list[SearchPlan]:
        """The plans for the root's first children: the greedy translation, samples, and those through a bridge."""
        plans = [SearchPlan(tree, "greedy", tree.root, tree.request())] if self.settings.greedy else []
        seeds = (derive_seed(tree.seed, "sample", number) for number in range(self.samples))
        plans += [SearchPlan(tree, "sample", tree.root, tree.request(seed)) for seed in seeds]
        return plans + [self._bridged_plan(tree, tree.root, number) for number in range(self.settings.bridged)]

    def _next_plan(self, tree: Tree, expansion: int) -> SearchPlan:
        """Selects a node by UCB and plans its child: a mutation of the best, or else a merge with the best."""
        node, seed = tree.select(self.settings.selection), derive_seed(tree.seed, "expansion", expansion)
        if not self._usable(node):
            if self.settings.bridged:
                return self._bridged_plan(tree, node, self.settings.bridged + expansion)
            return SearchPlan(tree, "sample", node, tree.request(seed))
        best = tree.best([each for each in tree.nodes if self._usable(each)])
        if node is best or not expansion:
            return SearchPlan(tree, "mutate", node, TranslationRequest(node.recon or tree.text, tree.direction, seed))
        request = tree.request()._replace(examples=((node.recon, node.text), (best.recon, best.text)))
        return SearchPlan(tree, "merge", node, request, tree.request() if self.settings.merge == "likelier" else None)

    def _bridged_plan(self, tree: Tree, parent: Node, number: int) -> SearchPlan:
        """The plan for a translation through a bridge language.

        Every other one goes through the pivot, which the model knows best. The first through each is not sampled.
        """
        pivot = self.pivots.get(tree.direction, ENGLISH)
        first, *rest = sorted(self._bridges(tree), key=lambda b: (b != pivot, derive_seed(tree.seed, b.code)))
        *earlier, bridge = (rest[at // 2 % len(rest)] if at % 2 and rest else first for at in range(number + 1))
        seed = derive_seed(tree.seed, "bridge", number) if bridge in earlier else None
        request = TranslationRequest(tree.text, Direction(tree.direction.source, bridge), seed)
        return SearchPlan(tree, "bridge", parent, request)

    def _bridges(self, tree: Tree) -> list[Language]:
        return [each for each in self.languages if each not in tree.direction]

    def _expand(self, plans: list[SearchPlan], depth: int) -> None:
        """Adds the planned nodes, simulates and scores them, and backs their rewards up."""
        grown = self._add_nodes(plans)
        usable = [(tree, node) for tree, node in grown if self._usable(node)]
        round_trip, direct, _ = self.settings.weights
        if round_trip or self.settings.expansions:
            simulated = self._simulate(usable, depth if round_trip else 0)
            for (_, node), (score, recon) in zip(usable, simulated, strict=True):
                node.base_reward, node.recon = round_trip * score, recon
        if direct:
            scores = self.adequacy((tree.text, node.text) for tree, node in usable)
            for tree, node in usable:
                node.base_reward += direct * scores[tree.text, node.text]
        for tree, node in grown:
            node.back_propagate(self._reward(tree, node))

    def _add_nodes(self, plans: list[SearchPlan]) -> Grown:
        """Carries out the plans."""
        choices = [[plan.request, plan.rival] if plan.rival else [plan.request] for plan in plans]
        drafts = self.translate(request for choice in choices for request in choice)
        likelier = [max(choice, key=lambda request: drafts[request].logprob) for choice in choices]
        final = translate_on(self.translate, likelier, [plan.tree.direction.target for plan in plans])
        return [
            (plan.tree, plan.tree.add(Node(draft.text, plan.how, plan.parent, self._fault(plan.tree, draft))))
            for plan, draft in zip(plans, final, strict=True)
        ]

    def _fault(self, tree: Tree, draft: Draft) -> str | None:
        if self.settings.faults == "reject":
            return fault(draft, tree.text, tree.direction, self.detect)
        return None if self.detect(draft.text) == tree.direction.target.iso else WRONG_LANGUAGE

    def _usable(self, node: Node) -> bool:
        """Whether a node may be scored and built on."""
        return not node.fault or self.settings.faults == "halve"

    def _reward(self, tree: Tree, node: Node) -> float:
        """The weighted mean of a node's round trip, direct similarity and agreement with the other candidates."""
        if not self._usable(node):
            return 0.0
        others = [each.text for each in tree.nodes if each is not node and self._usable(each)]
        agreement = fmean(chrf(node.text, text) for text in others) if others and self.settings.agreement else 0
        reward = (node.base_reward + self.settings.agreement * agreement) / sum(self.settings.weights)
        return round(reward * _GRID) / _GRID

    def _simulate(self, grown: Grown, depth: int) -> list[tuple[float, str]]:
        """For each node, how well its meaning survives the way back, and the best text that came back.

        With a depth that way is so many round trips through bridge languages, and without it one back-translation.
        """
        direct = self.settings.free or not depth
        backs = [TranslationRequest(node.text, tree.direction.back) for tree, node in grown] if direct else []
        ends = [Counter([node.text]) for _, node in grown]
        for level in range(depth):
            ends = self._round_trips(grown, ends, level, [] if level else backs)
        drafts = self.translate(backs)
        anchors = [[tree.text] for tree, _ in grown]  # what each node's ends are compared with
        for index, request in enumerate(backs):
            if depth:
                anchors[index].append(drafts[request].text)
            else:
                ends[index] = Counter([drafts[request].text])

        compared = list(zip(anchors, ends, strict=True))
        spoken = {a: tree.direction.source.iso for (tree, _), some in zip(grown, anchors, strict=True) for a in some}
        scores = self.consistency(((a, text) for some, end in compared for a in some for text in end), spoken)
        if depth:
            scores = {pair: score if score >= self.settings.floor else 0.0 for pair, score in scores.items()}
        means = [max(fmean([scores[a, t] for t in end], list(end.values())) for a in some) for some, end in compared]
        best = [max(end, key=lambda text: sum(scores[a, text] for a in some)) for some, end in compared]
        return list(zip(means, best, strict=True))

    def _round_trips(
        self, grown: Grown, starts: list[Counter[str]], level: int, extra: list[TranslationRequest]
    ) -> list[Counter[str]]:
        """Takes each text through the drawn bridges to the source language. Equal trips are made once, and counted.

        The `extra` requests join the first batch, so that the translator knows them afterwards.
        """
        trips = []
        for index, ((tree, node), texts) in enumerate(zip(grown, starts, strict=True)):
            bridges, (source, target) = self._bridges(tree), tree.direction
            draws = (derive_seed(tree.seed, node.text, level, draw) for draw in range(self.settings.width))
            for bridge, times in Counter(bridges[draw % len(bridges)] for draw in draws).items():
                out, home = Direction(source if level else target, bridge), Direction(bridge, source)
                trips += [(index, TranslationRequest(text, out), home, times * count) for text, count in texts.items()]
        halfway = self.translate([*(request for _, request, _, _ in trips), *extra])
        back = self.translate(TranslationRequest(halfway[request].text, home) for _, request, home, _ in trips)
        ends = [Counter[str]() for _ in grown]
        for index, request, home, count in trips:
            ends[index][back[TranslationRequest(halfway[request].text, home)].text] += count
        return ends
