"""A search tree over the translations of one sentence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from drivetrain.recipes.selfplay.translation.languages import Direction
from drivetrain.recipes.selfplay.translation.prompts import TranslationRequest


@dataclass(eq=False)
class Node:
    """A candidate translation with its search statistics, or at the root the source."""

    text: str
    how: str = "source"  # or greedy, sample, bridge, mutate or merge
    parent: "Node | None" = None
    fault: str | None = None
    recon: str = ""  # its reconstruction: what came back from it, in the source language
    base_reward: float = 0.0  # the part of its reward that does not depend on the other candidates
    reward: float = 0.0
    visits: int = 0
    total: float = 0.0  # of the rewards of it and all nodes below it
    children: list["Node"] = field(default_factory=list)

    @property
    def utility(self) -> float:
        """The mean reward of this node and all below it."""
        return self.total / self.visits

    @property
    def ucb(self) -> float:
        """The upper confidence bound by which nodes are selected."""
        assert self.parent
        return self.utility + 2 * math.sqrt(2 * math.log(self.parent.visits) / self.visits)

    def back_propagate(self, reward: float) -> None:
        """Counts a visit with that reward, here and in every ancestor."""
        node: Node | None = self
        while node:
            node.visits, node.total, node = node.visits + 1, node.total + reward, node.parent


class Tree:
    """One sentence to translate, and the candidates found so far."""

    def __init__(self, text: str, direction: Direction, seed: int) -> None:
        self.root, self.text, self.direction, self.seed = Node(text), text, direction, seed
        self.nodes: list[Node] = []
        """All but the root, in the order in which they were added."""
        self.has_language = True
        """False if the source shows no language, so that none can be asked of its translations."""

    def request(self, seed: int | None = None) -> TranslationRequest:
        """The request to translate the sentence directly. With a seed it is sampled."""
        return TranslationRequest(self.text, self.direction, seed)

    def add(self, node: Node) -> Node:
        node.parent = node.parent or self.root
        node.parent.children.append(node)
        self.nodes.append(node)
        return node

    def select(self, rule: str) -> Node:
        """The node to expand, by the rule of `search.selection`; of equals, the first."""
        if rule == "node":
            return max(self.level_order(), key=lambda node: node.ucb)
        node = self.root
        while node.children:
            node = max(node.children, key=lambda child: child.ucb)
        return node

    def best(self, among: list[Node]) -> Node:
        """The node with the highest utility; of equals, the later or deeper."""
        return max(reversed([node for node in self.depth_first() if node in among]), key=lambda node: node.utility)

    def level_order(self) -> list[Node]:
        """All nodes but the root, breadth first."""
        nodes = list(self.root.children)
        for node in nodes:
            nodes += node.children
        return nodes

    def depth_first(self, last_child_first: bool = False) -> Iterator[Node]:
        """All nodes but the root, each before its children."""
        step = 1 if last_child_first else -1
        stack = self.root.children[::step]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children[::step]
