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
        bins = _fill_bins(costs, rounds * ranks)
        if all(len(members) == 1 or sum(sizes[index] for index in members) <= budget for _, members in bins):
            return _assign_to_ranks(bins, ranks)
        rounds = math.ceil(rounds * 1.03)


def plan_padded(lengths: list[list[int]], costs: list[float], ranks: int, budget: int) -> list[list[list[int]]]:
    """`plan_step` for a model whose sequences are rows, padded to the longest. Each example has a list of lengths.

    A microbatch takes examples of about one length, and the budget counts its padding.
    """
    parts: list[list[int]] = []
    rows = longest = 0
    for index in sorted(range(len(lengths)), key=lambda index: -max(lengths[index])):
        if not parts or (rows + len(lengths[index])) * longest > budget:
            parts.append([])
            rows, longest = 0, max(lengths[index])
        parts[-1].append(index)
        rows += len(lengths[index])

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
