"""A rank in a fork of the command's process, which outlives it and keeps its imports warm for a restart."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil

from drivetrain.activity import current
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.engine.hardware import survives_fork
from drivetrain.launch.process import DYING_SECONDS, Pipes, wait_to_be_ended, work
from drivetrain.launch.rank import PRELOADED, Event, Job, RankTask
from drivetrain.launch.supervision.kept_memory import memory_files
from drivetrain.launch.supervision.names import RankName, plain_name
from drivetrain.launch.supervision.watchdog import descendants, kill
from drivetrain.parallel.mesh import Mesh


def can_fork(modules: list[str] = PRELOADED) -> bool:
    """Whether ranks can be forked from this process. If so, it imports the modules.

    A user's program may have threads, or have initialised its accelerator, and a fork survives neither.
    """
    if not current.command or sys.platform != "linux":
        return False
    for module in modules:
        importlib.import_module(module)
    return survives_fork()


class ForkedWorker:
    """A rank in a fork of this process."""

    def __init__(
        self,
        job: Job,
        config: LaunchedConfig,
        rank: int,
        mesh: Callable[[], Mesh],
        alone: bool,
        name: RankName = plain_name,
    ) -> None:
        """Forks the rank. One that is `alone` exits as any program does, closing a reward function's files."""
        ours, self._theirs = multiprocessing.Pipe()
        task = RankTask(job, config.timeout, rank, name, memory_files([rank]))
        if not (pid := os.fork()):
            ours.close()
            if work(task, rank, mesh, self._theirs) and alone:
                sys.exit()
            wait_to_be_ended()
        self.rank, self.alone, self._process = rank, alone, psutil.Process(pid)
        self._pipes = Pipes([ours], config, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if self._exit_code(DYING_SECONDS * (self.alone and not error)) is None:
            kill([*descendants(self._process.pid), self._process])
            self._exit_code(DYING_SECONDS)
        kill(self._pipes.helpers)
        for end in (*self._pipes.ends, self._theirs):
            end.close()

    def poll(self) -> list[Event]:
        """Waits a moment for the rank's next event, which may be its death."""
        self._pipes.tend(self._process.pid)
        code, (end,) = self._exit_code(0), self._pipes.ends
        if end.poll(0.1 if code is None else 0):
            return [end.recv()]
        return [] if code is None else [self._pipes.death(self.rank, code)]

    def _exit_code(self, patience: float) -> int | None:
        """The process's exit code, or None if it still runs after `patience` seconds."""
        with suppress(psutil.TimeoutExpired):
            return self._process.wait(patience)
        return None
