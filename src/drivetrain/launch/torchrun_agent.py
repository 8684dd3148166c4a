"""One of torchrun's processes as the supervisor of a forked rank, so that the ranks can be restarted in place."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from drivetrain import errors
from drivetrain.activity import current
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.errors import DrivetrainError, RankUnresponsive, RetryableError, RunError
from drivetrain.launch.forked_worker import ForkedWorker
from drivetrain.launch.rank import Event, Job
from drivetrain.launch.rendezvous import Meeting
from drivetrain.launch.supervision.board import StatusBoard
from drivetrain.launch.supervision.names import RankName, name_ranks
from drivetrain.launch.supervision.status import interval
from drivetrain.launch.supervision.store import StoreLost
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.parallel.mesh import Mesh

_ARRIVAL_SECONDS = 20  # for all agents to have heard of a failure, and to have ended their ranks
_QUICK_SECONDS = 0.1


class Agent:
    """Supervises one rank. The first agent to see a failure posts it for all.

    Each agent also watches the heartbeat of the next, in a ring, so a lost host is noticed long before it is a hang.
    """

    def __init__(
        self,
        job: Job,
        config: LaunchedConfig,
        meeting: Meeting,
        rank: int,
        name: RankName,
        join: Callable[[dist.Store], Mesh],
    ) -> None:
        self.job, self.config, self.rank, self.name, self._join = job, config, rank, name, join
        self._root, self._hosts = meeting.store, [member.host for member in meeting.members]
        self.size = len(self._hosts)
        self.records = False
        """Whether the last failure is this agent's to write down."""

    def attempt(self) -> Any:
        """Runs the rank in a fork. After a failure, all agents raise the one that was posted first."""
        self._store = self._root.under(f"attempt {current.restarts}")
        self._board = StatusBoard(self._store, self.rank, self.size)
        self._looked, self._done = time.monotonic(), False
        self._next_beats, self._next_silence = 0, 0.0
        try:
            with ForkedWorker(self.job, self.config, self.rank, self._mesh, alone=False, name=self.name) as child:
                try:
                    poll = partial(self._poll, child)
                    return supervise(self.size, self.config.timeout, poll, self.rank, self.name, self._board)
                except DrivetrainError as error:
                    failure = self._first_failure(error)
        except StoreLost as lost:
            # The store is on rank 0's host, so the first rank elsewhere speaks for those that have lost it.
            elsewhere = (rank for rank, host in enumerate(self._hosts) if host != self._hosts[0])
            self.records = self.rank == next(elsewhere, 0)
            raise RunError(f"{self._named([self.rank])} cannot go on: {lost}") from None
        if (absence := self._absence()) and isinstance(failure, RetryableError):
            raise RunError(f"{failure}\nOnly torchrun can restart the run: {absence}", step=failure.step)
        raise failure

    def _mesh(self) -> Mesh:
        return self._join(self._store.store.clone())  # type: ignore[attr-defined]

    def _poll(self, child: ForkedWorker) -> list[Event]:
        """The child's events, and once all ranks have finished, a `done` event for each of the others."""
        events = child.poll()
        try:
            if any(kind == "done" for kind, *_ in events):
                self._done = True
                self._board.finish()
                self._store.add("done", 1)
            all_done = self._look()
        except StoreLost:
            if not self._done:
                raise
            all_done = True  # the store may have been rank 0's, and have gone with it
        others = (rank for rank in range(self.size) if rank != self.rank)
        return events + [("done", rank, None) for rank in others] if all_done else events

    def _look(self) -> bool:
        """Now and then, looks at the other agents. It raises if one has failed, and says whether all are done."""
        period, elapsed = interval(self.config.timeout), time.monotonic() - self._looked
        if elapsed < (_QUICK_SECONDS if self._done else period):
            return False
        self._looked += elapsed
        if self._store.get("failure"):
            raise RunError("another process has posted the failure")
        if self._done and self._store.add("done", 0) == self.size:
            return True
        self._store.add(f"heartbeats {self.rank}", 1)
        following = (self.rank + 1) % self.size
        before, self._next_beats = self._next_beats, self._store.add(f"heartbeats {following}", 0)
        # Time for which this process was itself suspended does not count.
        self._next_silence = self._next_silence + min(elapsed, 2 * period + 0.2) if self._next_beats == before else 0
        if self._next_silence > self._store.patience:
            raise RankUnresponsive(
                f"{self._named([following])} has not answered for {self._store.patience:g} s, "
                "so that host is down or cut off"
            )
        return False

    def _first_failure(self, error: DrivetrainError) -> DrivetrainError:
        """Posts an error unless another agent was first, and returns the one that is posted."""
        own = json.dumps([self.rank, type(error).__name__, str(error), error.step])
        poster, kind, message, step = json.loads(self._store.set_once("failure", own))
        self.records = poster == self.rank
        return getattr(errors, kind)(message, step=step)

    def _absence(self) -> str:
        """A barrier with a timeout. It returns who has not heard of the failure and ended their rank, if anyone."""
        try:
            self._store.append("arrivals", f"{self.rank} ")
            deadline, arrived = (
                time.monotonic() + min(_ARRIVAL_SECONDS, self._store.patience),
                self._store.add("arrived", 1),
            )
            while arrived < self.size and time.monotonic() < deadline:
                time.sleep(_QUICK_SECONDS)
                arrived = self._store.add("arrived", 0)
            present = set(map(int, self._store.get("arrivals").split())) if arrived < self.size else range(self.size)
        except StoreLost as lost:
            return str(lost)
        absent = [rank for rank in range(self.size) if rank not in present]
        with suppress(StoreLost):  # one that comes at the last moment must not leave the agents of two minds
            absent = json.loads(self._store.set_once("absent", json.dumps(absent)))
        if not absent:
            return ""
        return f"no answer from {self._named(absent)}, where torchrun has ended or the host is down or cut off"

    def _named(self, ranks: list[int]) -> str:
        return name_ranks(ranks, self.name, (self._hosts[rank] for rank in ranks))
