"""The first meeting of torchrun's processes, at which they agree on a part of the store that is new.

The store outlives torchrun's restarts, with the addresses of ranks that are gone. Its count of restarts cannot name
the new part: each node counts for itself, a new node from 0, and a change of members is not counted at all.
"""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

from drivetrain.errors import RunError
from drivetrain.launch.supervision.names import RankName, name_ranks
from drivetrain.launch.supervision.store import TimedStore


class Member(NamedTuple):
    """What a process tells the others."""

    rank: int
    host: str
    address: str | None  # from which it reaches the store
    restarts: int  # by its own node's count


class Meeting(NamedTuple):
    """The new part of the store, and all processes by rank."""

    store: TimedStore
    members: list[Member]
    restarts: int  # torchrun's, as all agree


def meet(store: TimedStore, own: Member, size: int, seconds: float, name: RankName) -> Meeting:
    """Waits for so many seconds for all processes.

    Rank 0 numbers this start, and keeps posting that with the number of tickets taken. Each other rank takes a ticket,
    and believes only a posting that counts it, since that cannot be left from an earlier start.
    """
    pauses = _pauses(seconds)
    start = _await_start(store, pauses, seconds) if own.rank else store.add("starts", 1)
    fresh = store.under(f"start {start}")
    fresh.append("members", json.dumps(own) + "\n")
    fresh.add("present", 1)
    for _ in pauses:
        if not own.rank:
            store.set("start", f"{start} {store.add('tickets', 0)}")
        if fresh.add("present", 0) >= size and len(members := _members(fresh)) == size:
            return Meeting(fresh, members, max(start - 1, *(member.restarts for member in members)))
    members = _members(fresh)
    absent = sorted(set(range(size)) - {member.rank for member in members})
    here = name_ranks([member.rank for member in members], name, (member.host for member in members))
    raise RunError(f"{name_ranks(absent, name)} never started, though {here} waited for {seconds:g} s")


def _await_start(store: TimedStore, pauses: Iterator[None], seconds: float) -> int:
    ticket = store.add("tickets", 1)
    for _ in pauses:
        start, tickets = map(int, (store.get("start") or "0 0").split())
        if tickets >= ticket:
            return start
    raise RunError(f"rank 0 on {store.host} never started, in {seconds:g} s")


def _members(store: TimedStore) -> list[Member]:
    by_rank = {member.rank: member for member in map(Member._make, map(json.loads, store.get("members").splitlines()))}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _pauses(seconds: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, until they add up to so many seconds."""
    pause = 0.01
    while seconds > 0:
        yield
        time.sleep(pause)
        seconds, pause = seconds - pause, min(1.2 * pause, 0.5)
