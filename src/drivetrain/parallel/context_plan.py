"""Divides a data-parallel replica's examples among context groups of different sizes.

In each round, the replica's context ranks are partitioned into groups, and each group runs one microbatch. FSDP and
the experts keep all ranks in step, so a round takes as long as its slowest group.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

IMBALANCE = 1.05
"""A plan counts as balanced if it takes at most this many times as long as an even division."""


class Assignment(NamedTuple):
    """The examples of one group in one round."""

    size: int  # of the group
    members: list[int]


ContextRound = list[Assignment]
"""Its groups, in the order of their ranks. Each starts at a multiple of its size."""


@dataclass(frozen=True)
class ContextPlanner:
    """Plans for some examples. Every rank of their replica derives the same."""

    tokens: np.ndarray  # of each example
    costs: np.ndarray
    sizes: tuple[int, ...]  # those that a group may have, from 1 to all ranks. Each divides the next
    budget: int  # the tokens of all ranks in a round

    def least_groups(self) -> np.ndarray:
        """For each example, the size of the least group whose ranks' budgets hold it, or else of the largest."""
        holding = np.searchsorted(self._room(np.array(self.sizes[:-1])), self.tokens)
        return np.array(self.sizes)[holding]

    def balanced_groups(self, rounds: int) -> np.ndarray:
        """The least groups, with those of the costliest examples widened until the work is balanced."""
        groups, sizes, count = self.least_groups(), np.array(self.sizes), 1
        even = self.costs.sum() / self.sizes[-1]
        while len(narrow := np.flatnonzero(groups < self.sizes[-1])):
            if sum(map(self._slowest, self.plan(groups, rounds))) <= IMBALANCE * even:
                break
            costliest = narrow[np.argsort(-self.costs[narrow] / groups[narrow], kind="stable")[:count]]
            groups[costliest] = sizes[np.searchsorted(sizes, groups[costliest], side="right")]
            count *= 2
        return groups

    def plan(self, groups: np.ndarray, rounds: int) -> list[ContextRound]:
        """At least so many rounds, the slowest first, in which each example has a group of the given size.

        A group's tokens are within its ranks' budgets, unless it has a single example.
        """
        room = self._room(groups)
        is_alone = (groups > 1) & (2 * self.tokens > room)
        rounds = max(rounds, math.ceil(np.where(is_alone, room, np.minimum(self.tokens, room)).sum() / self.budget))
        while (found := self._fill(groups, rounds)) is None:
            rounds = math.ceil(rounds * 1.03)
        return sorted(found, key=self._slowest, reverse=True)

    def _fill(self, groups: np.ndarray, rounds: int) -> list[ContextRound] | None:
        """Greedy bin packing, from the largest groups to the smallest. None if that many rounds are too few.

        The costliest example left goes where it would hold up no other group, or else to the group with the least work.
        """
        plan: list[ContextRound] = [[] for _ in range(rounds)]
        free, slowest = np.full(rounds, self.sizes[-1]), np.zeros(rounds)
        for size in reversed(self.sizes):
            round_of = np.repeat(np.arange(rounds), free // size)  # for each group that the free ranks can form
            loads, held = np.zeros(len(round_of)), np.zeros(len(round_of), np.int64)
            members: list[list[int]] = [[] for _ in round_of]
            own = np.flatnonzero(groups == size)
            for example in own[np.argsort(-self.costs[own], kind="stable")].tolist():
                fitting = np.flatnonzero((held == 0) | (held + self.tokens[example] <= self._room(size)))
                if not len(fitting):
                    return None
                load, idle = self.costs[example] / size, slowest[round_of[fitting]] - loads[fitting]
                best = fitting[idle.argmax() if idle.max() >= load else loads[fitting].argmin()]
                members[best].append(example)
                loads[best] += load
                held[best] += self.tokens[example]
                slowest[round_of[best]] = max(slowest[round_of[best]], loads[best])
            for number, examples in zip(round_of, members, strict=True):
                if examples or size == 1:  # a rank that is left over runs an empty microbatch
                    plan[number].append(Assignment(size, sorted(examples)))
                    free[number] -= size
        return plan

    def _room(self, size: int | np.ndarray) -> int | np.ndarray:
        """The tokens that a group of that size holds."""
        return self.budget * size // self.sizes[-1]

    def _slowest(self, groups: ContextRound) -> float:
        """The work of a round's busiest rank."""
        return max(self.costs[members].sum() / size for size, members in groups)


def assignment_of(groups: ContextRound, rank: int) -> Assignment:
    """The group that a context rank belongs to in a round."""
    return [group for group in groups for _ in range(group.size)][rank]
