"""Ends a job in which no rank makes progress, and says where each one is."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from drivetrain.activity import IDLE, current
from drivetrain.console import console, printable
from drivetrain.errors import DrivetrainError, Hang, RankUnresponsive, RetryableError
from drivetrain.launch.supervision.board import StatusBoard
from drivetrain.launch.supervision.names import RankName, name_ranks, plain_name
from drivetrain.launch.supervision.status import Status, interval, observed
from drivetrain.launch.supervision.store import StoreLost

START_SECONDS = 120  # added to the timeout until every rank has been heard from
_GRACE_SECONDS = 10


class Watchdog:
    """Collects the ranks' statuses, and tells when the job is hung.

    It counts only the time for which it was itself awake, so a job that was suspended as a whole is not hung.
    With a `board`, it is given only one rank's statuses, and learns of the others from that.
    """

    def __init__(
        self, workers: int, timeout: float, name: RankName = plain_name, board: StatusBoard | None = None
    ) -> None:
        self.workers, self.timeout, self.name, self._board = workers, timeout, name, board
        self.latest: dict[int, Status] = {}
        self.steps: dict[int, int] = {}
        """Each rank's exact step. By a status, which can be a second old, two crashes could seem to be in one step."""
        self.finished: set[int] = set()
        self._last_heartbeat: dict[int, float] = {}
        self._awake = self._last_progress = 0.0
        self._exchanged = -math.inf
        self._clock = time.monotonic()

    def note(self, status: Status) -> None:
        """Records a rank's status."""
        before, self.latest[status.rank] = self.latest.get(status.rank), status
        if before is None or status.heartbeats != before.heartbeats:
            self._last_heartbeat[status.rank] = self._awake
        if before is None or status.moves != before.moves:
            self._last_progress = self._awake

    def diagnosis(self) -> Hang | None:
        """The error that says where each rank is, or None unless the job is hung. Call it once an interval or more."""
        now = time.monotonic()
        self._awake, self._clock = self._awake + min(now - self._clock, 2 * interval(self.timeout) + 0.2), now
        if not self.timeout:
            return None
        if self._board:
            self._exchange(self._board)
        if self._awake - self._last_progress <= self._allowed():
            return None
        try:
            self._read_board()
        except StoreLost as lost:
            return RankUnresponsive(f"nothing has progressed for {self.timeout:g} s: {lost}", step=self._step)
        alike: dict[str, list[int]] = {}
        # Those that wait for nobody come first, since the others wait for them.
        for rank in sorted(range(self.workers), key=lambda rank: 2 if self._is_idle(rank) else self._waits(rank)):
            alike.setdefault(self._state(rank), []).append(rank)
        lines = [f"  {self._named(ranks)} {state}{self._absent(ranks)}" for state, ranks in alike.items()]
        frozen = any(not (self.answers(rank) or rank in self.finished) for rank in self.latest)
        text = "\n".join([f"nothing has progressed for {self.timeout:g} s, which is the timeout:", *lines[:12]])
        return (RankUnresponsive if frozen else Hang)(text, step=self._step)

    def answers(self, rank: int) -> bool:
        """Whether a rank's heartbeat is recent."""
        return rank in self._last_heartbeat and self._awake - self._last_heartbeat[rank] < self.timeout / 2

    def placed(self, rank: int, death: DrivetrainError) -> DrivetrainError:
        """A dead rank's error, with its step and with where the rank was last seen."""
        seen = self._last_seen(rank, with_host=True) if isinstance(death, RetryableError) else ""
        return type(death)(f"{death}{seen}", step=self.steps.get(rank, self._step))

    def _allowed(self) -> float:
        """The seconds without progress that make a hang."""
        started = self._board.started if self._board else len(self.latest)
        # Low ranks go first, so that few have to read the board before the diagnosis is known to all.
        turn = 2 * interval(self.timeout) * self._board.rank.bit_length() if self._board else 0
        return self.timeout + turn + (START_SECONDS if started < self.workers else 0)

    def _exchange(self, board: StatusBoard) -> None:
        if self._awake - self._exchanged >= interval(self.timeout):
            self._exchanged = self._awake
            if board.exchange(self.latest.get(board.rank), self._awake - self._last_progress):
                self._last_progress = self._awake

    def _read_board(self) -> None:
        """Takes in the other ranks' statuses. One answers if it still posted when half of the timeout had passed."""
        for status, idle, finished in self._board.read() if self._board else ():
            if self._board and status.rank != self._board.rank:
                self.latest[status.rank] = status
                self._last_heartbeat[status.rank] = self._awake if idle >= self.timeout / 2 else -math.inf
                self.finished.update([status.rank] if finished else [])

    @property
    def _step(self) -> int:
        return max((status.step for status in self.latest.values()), default=0)

    def _waits(self, rank: int) -> bool:
        """Whether a rank is alive and waiting for others."""
        return rank not in self.finished and self.answers(rank) and bool(self.latest[rank].waits)

    def _is_idle(self, rank: int) -> bool:
        """Whether a rank of some role is alive and waiting for its next call."""
        return rank not in self.finished and self.answers(rank) and self.latest[rank].doing.startswith(IDLE)

    def _last_seen(self, rank: int, with_host: bool = False) -> str:
        if not (status := self.latest.get(rank)):
            return ""
        return f"; it was last seen {f'on {status.host}, ' if with_host else ''}in {status.doing}, at {status.place}"

    def _named(self, ranks: list[int]) -> str:
        hosts = [self.latest[rank].host for rank in ranks if rank in self.latest and rank not in self.finished]
        return name_ranks(ranks, self.name, hosts) + (":" if hosts else "")

    def _state(self, rank: int) -> str:
        """What a rank is doing, in words that ranks in the same state share."""
        if rank in self.finished or rank not in self.latest:
            return "finished" if rank in self.finished else "never started"
        status = self.latest[rank]
        if not self.answers(rank):
            return f"no answer, so it is frozen or cut off{self._last_seen(rank)}"
        if self._is_idle(rank):
            return IDLE
        state = f"waiting for {status.waits}" if status.waits else "stuck"
        return f"{state}, in {status.doing}, at {status.place}"

    def _absent(self, ranks: list[int]) -> str:
        """Names the members of these ranks' groups that are not in the same operation."""
        waiting = {rank: (each.waits, each.peers) for rank, each in self.latest.items() if self._waits(rank)}
        own = {waiting[rank] for rank in ranks if rank in waiting and not self._is_idle(rank)}
        absent = {peer for operation, peers in own for peer in peers if waiting.get(peer) != (operation, peers)}
        return f"; {name_ranks(sorted(absent), self.name)} never arrived" if absent else ""


@contextmanager
def guarded(
    rank: int,
    workers: int,
    timeout: float,
    record: Callable[[Hang], None],
    name: RankName = plain_name,
    board: StatusBoard | None = None,
) -> Iterator[None]:
    """Runs a watchdog inside a rank that no launcher of ours watches.

    `record` gets a hang that cannot be raised.
    """
    watchdog, hangs, ended = Watchdog(workers, timeout, name, board), list[Hang](), threading.Event()
    interruptible = workers == 1 and threading.current_thread() is threading.main_thread()
    thread, earlier, helpers = threading.get_ident(), descendants(os.getpid()), set[psutil.Process]()

    def report(status: Status) -> None:
        watchdog.note(status)
        diagnosis = watchdog.diagnosis()
        if not diagnosis or ended.is_set():
            return
        hangs.append(diagnosis)
        helpers.update(descendants(os.getpid()) - earlier)
        if interruptible:
            current.stoppable = False
            signal.pthread_kill(thread, signal.SIGINT)
        # A wait in a collective cannot be interrupted. The first rank that can speaks for all.
        speaks = not interruptible and not any(map(watchdog.answers, range(rank)))
        if not ended.wait(0 if speaks else _GRACE_SECONDS):
            console.print(f"error: {printable(str(diagnosis))}")
            record(diagnosis)
            kill(helpers)
            os._exit(1)

    try:
        with observed(rank, timeout, report):
            yield
    except KeyboardInterrupt:
        if hangs:
            kill(helpers)
            raise hangs[0] from None
        raise
    finally:
        ended.set()


def descendants(pid: int) -> set[psutil.Process]:
    """All processes below one. A reward function may have started some, to run a reply's code, say."""
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return set()


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kills those of the processes that still exist."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
