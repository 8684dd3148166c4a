"""The ranks' statuses under torchrun, where no launcher sees them all."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from drivetrain.launch.supervision.status import Status
from drivetrain.launch.supervision.store import StoreLost, TimedStore


class Posting(NamedTuple):
    """What a rank has last posted."""

    status: Status
    idle: float  # for how long it had by then seen no rank move
    finished: bool


class StatusBoard:
    """Shares statuses through a store, at a cost for each rank that does not grow with their number.

    Each rank posts its own status, and counts its moves in a counter that all share. The statuses are read only once
    that counter has stood still for the whole timeout.
    """

    def __init__(self, store: TimedStore, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.started = 0
        """How many ranks have posted a status."""
        self._posted: Status | None = None
        self._moves = 0  # of all ranks

    def exchange(self, status: Status | None, idle: float) -> bool:
        """Posts this rank's status, if it is a new one, and returns whether any rank has moved since the last call."""
        before, new = self._moves, status if status != self._posted else None
        with suppress(StoreLost):  # no news, then
            if self.started < self.size:
                self.started = self.store.add("started", int(bool(new and not self._posted)))
            moved = new and not (self._posted and self._posted.moves == new.moves)
            self._moves = self.store.add("moves", int(bool(moved)))
            if new:
                self._post(new, idle if self._moves == before else 0, finished=False)
        return self._moves != before

    def finish(self) -> None:
        """Says that this rank has finished."""
        if self._posted:
            self._post(self._posted, 0, finished=True)

    def read(self) -> list[Posting]:
        """The postings of all ranks that have started."""
        self._moves, postings = self.store.add("moves", 0), []
        for text in self.store.get_all([f"status {rank}" for rank in range(self.size)]):
            fields, moves, idle, finished = json.loads(text)
            status = Status(**fields | {"peers": _unpacked(fields["peers"])})
            postings.append(Posting(status, idle if moves == self._moves else 0, finished))
        return postings

    def _post(self, status: Status, idle: float, finished: bool) -> None:
        self._posted, fields = status, asdict(status) | {"peers": _packed(status.peers)}
        self.store.set(f"status {self.rank}", json.dumps([fields, self._moves, round(idle, 2), finished]))


def _packed(peers: Sequence[int]) -> list[int] | dict[str, list[int]]:
    return {"range": [peers.start, peers.stop, peers.step]} if isinstance(peers, range) else list(peers)


def _unpacked(peers: list[int] | dict[str, list[int]]) -> Sequence[int]:
    return range(*peers["range"]) if isinstance(peers, dict) else tuple(peers)
