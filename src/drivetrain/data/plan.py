"""Divides a step's examples among ranks and microbatches. Every rank derives the same plan."""

import heapq
import math


def plan_step(sizes: list[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """The examples' indices, by rank and then microbatch.

    Microbatches are about equally full, and within the budget unless they hold a single example. All ranks get the
    same number, with empty ones if need be, so that none waits on a collective that another skips.
    """
    rounds = max(1, math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks)))
    while True:
        bins = _spread(sizes, rounds * ranks)
        if all(load <= budget or len(members) == 1 for load, members in bins):
            return [[sorted(members) for _, members in bins[rank::ranks]] for rank in range(ranks)]
        rounds = math.ceil(rounds * 1.03)


def _spread(sizes: list[int], count: int) -> list[tuple[int, list[int]]]:
    """Puts the largest example left into the emptiest bin. The fullest bin comes first in the result."""
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, members = bins[0]
        members.append(index)
        heapq.heapreplace(bins, (load + sizes[index], members))
    return sorted(bins, reverse=True)
