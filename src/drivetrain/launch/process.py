"""A rank in a process on this machine: its side of the pipe to the launcher, and what its death means."""

import os
import pickle
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cloudpickle
import psutil

from drivetrain.activity import NVML_CHECK, current
from drivetrain.config.memory import out_of_memory
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.errors import RankLost, RetryableError, RunError
from drivetrain.launch.rank import Event, RankTask, serve
from drivetrain.launch.supervision.names import RankName
from drivetrain.launch.supervision.watchdog import descendants, kill
from drivetrain.parallel.mesh import Mesh

RpcHandler = Callable[[Any], Any] | None
DYING_SECONDS = 30  # a large process takes a while to go, and one that is stuck in a driver never does
_LOOK_SECONDS = 2
_answers: SimpleQueue[Any] = SimpleQueue()
_senders: list[Callable[[Event], None]] = []  # this process's own, if it is a rank


def work(task: RankTask, rank: int, mesh: Callable[[], Mesh], pipe: Connection) -> bool:
    """Runs a rank's job, and returns whether it was done. The process exits by itself once the launcher has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
    signal.signal(signal.SIGTERM, lambda number, frame: setattr(current, "stop", number))
    os.environ.pop(NVML_CHECK, None)  # a rank may wake CUDA, which is the surer test of it
    threading.Thread(target=_listen, args=(pipe,), daemon=True).start()
    lock = threading.Lock()

    def send(event: Event) -> None:
        with lock, suppress(OSError):
            pipe.send(event)

    _senders.append(send)
    return serve(task, rank, mesh, send)


def ask_launcher(question: Any) -> Any:
    """From a local rank, calls the launcher's `rpc_handler` in the user's own process, and gives its result."""
    _senders[-1](("ask", cloudpickle.dumps(question)))
    return pickle.loads(_answers.get())


def wait_to_be_ended() -> None:
    """Waits to be ended. If this rank left by itself, its peers would fail for losing it."""
    threading.Event().wait()


def _listen(pipe: Connection) -> None:
    """Takes the launcher's answers and requests to stop, and ends this process once the launcher has gone."""
    with suppress(EOFError, OSError):
        while True:
            message = pipe.recv()
            if isinstance(message, bytes):
                _answers.put(message)
            else:
                current.stop = message
    kill(descendants(os.getpid()))
    os._exit(1)


class Pipes:
    """The launcher's ends of the pipes to its ranks, and what it knows of their processes."""

    def __init__(self, ends: list[Connection], config: LaunchedConfig, name: RankName) -> None:
        self.ends, self.config, self.name, self._told = ends, config, name, False
        self._kills, self._killed = _kills_for_memory(), -float("inf")
        self.helpers, self._looked = set[psutil.Process](), 0.0
        """What a reward function has started. Once its rank has died, there is no other way to find them."""

    def tend(self, *pids: int) -> None:
        """Passes on any request to stop, and tracks the children of `pids`, which run the user's code. Call often."""
        for end in self.ends if current.stop and not self._told else ():
            end.send(current.stop)
            self._told = True
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            self.helpers = {helper for helper in self.helpers if helper.is_running()}.union(*map(descendants, pids))
            self._looked = time.monotonic()
        self._count_kills()

    def _count_kills(self) -> None:
        if (kills := _kills_for_memory()) != self._kills:
            self._kills, self._killed = kills, time.monotonic()

    def death(self, rank: int, code: int) -> Event:
        """The event for a rank that has exited with this code."""
        self._count_kills()
        name = self.name(rank)
        if code >= 0:
            return "died", rank, RetryableError(f"{name} exited with code {code}")
        if -code != signal.SIGKILL:
            return "died", rank, RetryableError(f"{name} was ended by signal {-code} ({signal.strsignal(-code)})")
        if time.monotonic() - self._killed < DYING_SECONDS:
            cause = f"the system ended {name} on {socket.gethostname()}"
            return "died", rank, RunError(out_of_memory(self.config, cause))
        return "died", rank, RankLost(f"{name} was ended by SIGKILL")


def _kills_for_memory() -> list[str]:
    """The system's count of OOM kills. Linux tells the victim's parent no more than of any other SIGKILL."""
    counters = Path("/proc/vmstat")
    return re.findall(r"oom_kill \d+", counters.read_text()) if counters.exists() else []
