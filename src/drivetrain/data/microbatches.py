"""Divides a step's examples among ranks and microbatches. Every rank derives the same plan."""

import heapq
import math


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
        bins = _spread(costs, rounds * ranks)
        if all(len(members) == 1 or sum(sizes[index] for index in members) <= budget for _, members in bins):
            return _deal(bins, ranks)
        rounds = math.ceil(rounds * 1.03)


def _spread(costs: list[float], count: int) -> list[tuple[float, list[int]]]:
    """Puts the dearest example left into the emptiest bin. The fullest bin comes first in the result."""
    bins: list[tuple[float, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, members = bins[0]
        members.append(index)
        heapq.heapreplace(bins, (load + costs[index], members))
    return sorted(bins, reverse=True)


def _deal(bins: list[tuple[float, list[int]]], ranks: int) -> list[list[list[int]]]:
    """Similar bins run at the same time, the fullest of them on the rank that has had the least to do."""
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0.0] * ranks
    for start in range(0, len(bins), ranks):
        for rank, (load, members) in zip(sorted(range(ranks), key=totals.__getitem__), bins[start:], strict=False):
            plan[rank].append(sorted(members))
            totals[rank] += load
    return plan
