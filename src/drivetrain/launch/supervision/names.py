"""How messages name ranks and their hosts."""

from collections.abc import Callable, Iterable, Sequence

RankName = Callable[[int], str]
"""Gives `rank 5`, followed by the rank's role if it has one."""


def plain_name(rank: int) -> str:
    return f"rank {rank}"


def name_ranks(ranks: Sequence[int], name: RankName, hosts: Iterable[str] = ()) -> str:
    """Several ranks in a few words, such as `ranks 0, 1 and rank 5 (reference) on node-a, node-b`."""
    by_role: dict[str, list[int]] = {}
    for rank in ranks:
        by_role.setdefault(name(rank).removeprefix(plain_name(rank)), []).append(rank)
    named = " and ".join(f"{'ranks' if own[1:] else 'rank'} {listed(own, 8)}{role}" for role, own in by_role.items())
    distinct = list(dict.fromkeys(hosts))
    return f"{named} on {listed(distinct, 3)}" if distinct else named


def listed(items: Sequence[object], most: int) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if items[most:] else "")
