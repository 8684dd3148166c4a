"""The launcher's event loop: shows rank 0's output, and waits for the result or the first failure."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from drivetrain.activity import current
from drivetrain.console import log
from drivetrain.errors import DrivetrainError, InputError, RankLost
from drivetrain.launch.rank import Event, Failure
from drivetrain.launch.supervision.board import StatusBoard
from drivetrain.launch.supervision.names import RankName, plain_name
from drivetrain.launch.supervision.signals import leaving
from drivetrain.launch.supervision.watchdog import Watchdog
from drivetrain.training.monitoring.progress import Progress

_GRACE_SECONDS = 2  # for the death of a process to be noticed, after its peers have failed for losing it


def supervise(
    workers: int,
    timeout: float,
    poll: Callable[[], list[Event]],
    result_rank: int = 0,
    name: RankName = plain_name,
    board: StatusBoard | None = None,
) -> Any:
    """Handles the ranks' events until all are done, and returns the result of `result_rank`.

    `poll` waits a moment for events. It gives `died`, with the rank and an error, if a process has gone.
    """
    results: dict[int, Any] = {}
    failures: list[Failure] = []
    deadline, watchdog = float("inf"), Watchdog(workers, timeout, name, board)
    displays: list[tuple[Progress, ExitStack]] = []  # a step's search has its own, within that of the steps
    with ExitStack() as shown:
        while len(results) < workers and time.monotonic() < deadline:
            if hang := watchdog.diagnosis():
                raise hang
            for kind, *arguments in poll():
                if kind == "status":
                    watchdog.note(*arguments)
                    current.stoppable = True  # a rank that has nothing to save will say so
                    if arguments[0].quits:
                        raise leaving(arguments[0].quits)
                elif kind == "step":
                    watchdog.steps[arguments[0]] = arguments[1]
                elif kind == "log":
                    log.log(*arguments)
                elif kind == "open":
                    own = shown.enter_context(ExitStack())
                    displays.append((own.enter_context(Progress(*arguments)), own))
                elif kind == "update":
                    displays[-1][0].update(*arguments)
                elif kind == "close":
                    displays.pop()[1].close()
                elif kind == "done":
                    results[arguments[0]] = arguments[1]
                    watchdog.finished.add(arguments[0])
                elif kind == "died":
                    raise watchdog.placed(*arguments)
                elif kind == "failed":
                    failures += arguments
                    # Rank 0's messages come before its failure, so then there is nothing left to wait for.
                    settled = failures[-1].rank == 0 and failures[-1].ours
                    deadline = min(deadline, time.monotonic() + (0 if settled else _GRACE_SECONDS))
    if failures:
        raise _root_cause(failures, name)
    return results[result_rank]


def _root_cause(failures: list[Failure], name: RankName) -> DrivetrainError:
    """The error to report: the first that is not just the loss of a peer, with its rank named where that matters."""
    first = min(failures, key=lambda failure: isinstance(failure.error, RankLost))
    if not first.ours:
        return first.error
    everywhere = any(other.rank == 0 and str(other.error) == str(first.error) for other in failures)
    if everywhere or (isinstance(first.error, InputError) and first.host == socket.gethostname()):
        return first.error
    return first.error.saying(f"{name(first.rank)} on {first.host}: {first.error}")
