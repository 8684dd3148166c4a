"""Divides a step's examples among ranks and microbatches. Every rank derives the same plan.

Up to 8 ranks are planned example by example. More ranks form groups, and the examples are sorted by cost into rows that
have one for each group. The plan is made for one group, as if each row were its largest example, and all groups follow
it. So each keeps to the budget, all have equally many microbatches, and planning takes no longer for more groups.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

_GROUP = 8  # ranks, or the next number that divides them all
_NONE = -1


@dataclass(frozen=True, eq=False)
class Placement:
    """Which data-parallel rank has each example of a step."""

    rows: np.ndarray  # [rows, groups]: the examples' indices, or _NONE
    shares: list[list[int]]  # the rows of each rank of a group

    def restricted(self, kept: range, count: int) -> "Placement":
        """That of a slice of the `count` examples, with each on the rank that it is on now."""
        indices = np.full(count + 1, _NONE)
        indices[kept] = np.arange(len(kept))
        rows = indices[self.rows]
        filled = (rows != _NONE).any(1)
        return Placement(rows, [[row for row in share if filled[row]] for share in self.shares])


@dataclass(frozen=True)
class StepPlan:
    """One rank's microbatches, as the examples' indices, and where all the examples are."""

    microbatches: list[list[int]]
    placement: Placement


def deal(costs: Callable[[], np.ndarray], count: int, ranks: int) -> np.ndarray:
    """The `Placement.rows` for that many examples. Their costs are asked for only if there are several groups."""
    groups = ranks // next((size for size in range(_GROUP, ranks) if ranks % size == 0), ranks)
    if groups == 1:
        return np.arange(count)[:, None]
    # No two keys are equal, so every machine's sort gives the same order.
    keys = np.sort(-(costs().astype(np.int64) << 28) + np.arange(count))
    return np.append(keys & (2**28 - 1), np.full(-count % groups, _NONE)).reshape(-1, groups)


def plan_rows(
    rows: np.ndarray,
    placement: Placement | None,
    divide: Callable[[list[int], int], list[list[list[int]]]],
    ranks: int,
    rank: int,
) -> StepPlan:
    """A rank's plan. With a placement, the examples stay where that has them, and only the microbatches are new.

    `divide` takes some rows and a number of ranks, and gives `plan_step` or `plan_padded` of those rows.
    """
    size = ranks // rows.shape[1]
    group, member = divmod(rank, size)
    if placement:
        plans = [divide(share, 1)[0] for share in placement.shares]
        own = [[placement.shares[member][at] for at in members] for members in plans[member]]
        own += [[]] * (max(map(len, plans)) - len(own))
    else:
        plans = divide(list(range(len(rows))), size)
        own, placement = plans[member], Placement(rows, [sorted(chain(*plan)) for plan in plans])
    indices = rows[:, group].tolist()
    return StepPlan([sorted(indices[row] for row in members if indices[row] != _NONE) for members in own], placement)


def plan_step(sizes: list[int], costs: list[float], ranks: int, budget: int, wanted: int = 1) -> list[list[list[int]]]:
    """The examples' indices, by rank and then microbatch.

    Microbatches cost about the same, and their sizes are within the budget unless they hold a single example. All
    ranks get the same number, with empty ones if need be, so that none waits on a collective that another skips. That
    number is at least `wanted`, if there are examples enough.
    """
    needed = math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks))
    needed = max(needed, math.ceil(len(sizes) / max(1, budget // max(1, min(sizes, default=1))) / ranks))
    rounds = max(1, needed, min(wanted, math.ceil(len(sizes) / ranks)))
    while True:
        bins = _fill_bins(costs, rounds * ranks)
        if all(len(members) == 1 or sum(sizes[index] for index in members) <= budget for _, members in bins):
            return _assign_to_ranks(bins, ranks)
        rounds = math.ceil(rounds * 1.03)


def plan_padded(shapes: list[tuple[int, int]], costs: list[float], ranks: int, budget: int) -> list[list[list[int]]]:
    """`plan_step` for a model whose sequences are padded to the longest of a microbatch.

    An example's shape is its number of sequences and its longest length. A microbatch takes examples of about one
    length, and the budget counts its padding.
    """
    parts: list[list[int]] = []
    sequences = longest = 0
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index][1]):
        if not parts or (sequences + shapes[index][0]) * longest > budget:
            parts.append([])
            sequences, longest = 0, shapes[index][1]
        parts[-1].append(index)
        sequences += shapes[index][0]

    def cost(members: list[int]) -> float:
        return sum(costs[index] for index in members)

    while not parts or len(parts) % ranks:
        divided = max((members for members in parts if len(members) > 1), key=cost, default=[])
        half = len(divided) // 2
        parts.append(divided[half:])
        del divided[half:]
    return _assign_to_ranks(sorted(((cost(members), members) for members in parts), reverse=True), ranks)


def _fill_bins(costs: list[float], count: int) -> list[tuple[float, list[int]]]:
    """Greedy bin packing: the costliest example left goes into the emptiest bin. The fullest bin is listed first."""
    bins: list[tuple[float, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, members = bins[0]
        members.append(index)
        heapq.heapreplace(bins, (load + costs[index], members))
    return sorted(bins, reverse=True)


def _assign_to_ranks(bins: list[tuple[float, list[int]]], ranks: int) -> list[list[list[int]]]:
    """Assigns bins to ranks. Similar bins run at the same time, the fullest on the rank with the least work so far."""
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0.0] * ranks
    for start in range(0, len(bins), ranks):
        for rank, (load, members) in zip(sorted(range(ranks), key=totals.__getitem__), bins[start:], strict=False):
            plan[rank].append(sorted(members))
            totals[rank] += load
    return plan
