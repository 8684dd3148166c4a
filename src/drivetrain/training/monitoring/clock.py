"""`timings.jsonl`, and all that follows from the time: when to save, when to stop, and which rank is slow."""

import math
import socket
import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from drivetrain.activity import SAVING_THREAD, current
from drivetrain.config.run import RunConfig
from drivetrain.errors import StopRequested
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import Mesh
from drivetrain.training.checkpoints import SaveCost
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import StepLog
from drivetrain.training.monitoring.stragglers import Stragglers


class Due(NamedTuple):
    """What the run must do after a step."""

    save: bool
    stop: StopRequested | None
    copy: bool  # renew the in-memory checkpoint


class Clock:
    """Times the run, and decides when to save and stop.

    Clocks and signals differ between ranks, so they decide together, with one all_reduce a step.
    """

    def __init__(
        self,
        settings: RunConfig,
        mesh: Mesh,
        log: StepLog,
        step: int,
        since: float,
        incidents: Incidents,
        saved: int | None = None,
    ) -> None:
        """Time counts from `since`, or from the end of the step resumed from if that is later.

        `saved` is the last step on disk, which is earlier than `step` after a restart from memory.
        """
        self.settings, self.mesh, self.log, self.incidents = settings, mesh, log, incidents
        self.totals, self.waited = defaultdict[str, float](float), 0.0
        """Seconds by phase over the whole run, and those within them that a rank spent waiting, on average."""
        unsaved = 0.0  # the seconds of the steps that are only in memory
        for line in log.rewind(step, leniently=True):
            self._count(line)
            unsaved += sum(line["seconds"].values()) if saved is not None and line["step"] > saved else 0
            since = max(since, line["ended"])
        self._stragglers = Stragglers(mesh.world.all_gather_object(socket.gethostname()))
        self._copied = self._ticked = time.time()
        self._saved = self._ticked - unsaved
        # Of an attempt that failed, only the steps that it saved are worth anything.
        self._ended, kind = min(since, self._ticked), "restarts" if current.restarts else "start-up"
        current.spent = defaultdict(float, {kind: self._ticked - self._ended})
        comm_stats.take()

    def tick(self, step: int, cost: SaveCost, copy_cost: float = math.inf) -> Due:
        """Logs a step's timings, and says whether to save or stop. Call it on all ranks after each step.

        `copy_cost` is the seconds that an in-memory checkpoint takes, if the run can have one.
        """
        now, margin = time.time(), time.time() - self._ticked + cost.duration
        ahead = now + (now - self._ticked) / 2  # so that the nearest step is saved
        is_saving = any(thread.name == SAVING_THREAD for thread in threading.enumerate())
        ages = ahead - self._saved, ahead - self._copied, now - current.began
        shared = self._all_gather(*self._stop_reasons(margin), *ages, *cost, copy_cost, is_saving, *comm_stats.take())
        signals, late, unsaved, uncopied, age, costs, durations, copy_costs, saving, work, busy, waited = shared
        has_copy = math.isfinite(max(copy_costs))
        save = unsaved[0] >= save_interval(self.settings, SaveCost(max(costs), max(durations)), age[0], has_copy)
        copy = not any(saving) and uncopied[0] >= copy_interval(max(copy_costs), age[0])
        spent, current.spent = current.spent, defaultdict(float)
        spent["other"] = max(now - self._ended - sum(spent.values()), 0)
        seconds = {name: round(value, 6) for name, value in spent.items()}
        line = {"step": step, "ended": now, "seconds": seconds, "waiting": round(sum(waited) / len(waited), 6)}
        self.log.append(line)
        self._count(line)
        self._ended = self._ticked = now
        for message in self._stragglers.note(work, busy) if self.mesh.is_rank0 else ():
            self.incidents.warn("straggler", step, message)
        return Due(save, _stop(signals, late), copy)

    def saved(self) -> None:
        self._saved = self._copied = time.time()

    def copied(self) -> None:
        self._copied = time.time()

    def check(self) -> None:
        """Raises if the run must stop. It is for long work within a step that keeps its own results."""
        if stop := _stop(*self._all_gather(*self._stop_reasons(0))):
            raise stop

    def _stop_reasons(self, margin: float) -> tuple[int, bool]:
        """This rank's stop signal, and whether the time limit will have passed in so many seconds."""
        limit = self.settings.time_limit
        return current.stop, limit is not None and time.time() + margin - current.began >= limit

    def _all_gather(self, *values: float) -> list[list[float]]:
        """Every rank's number, for each of the values."""
        table = torch.zeros(len(values), self.mesh.world.size, dtype=torch.float64)
        table[:, self.mesh.world.rank] = torch.tensor(values, dtype=torch.float64)
        return self.mesh.world.all_reduce(table).tolist()

    def _count(self, line: dict[str, Any]) -> None:
        for name, seconds in line["seconds"].items():
            self.totals[name] += seconds
        self.waited += line["waiting"]


def save_interval(settings: RunConfig, cost: SaveCost, age: float, has_copy: bool = False) -> float:
    """The seconds between checkpoints on disk.

    By default saving takes 1% of the time, and once faults have come, Young's rule balances it against the lost work.
    A run that `has_copy` in memory leaves the faults to that, and half of the 1%.
    """
    if settings.save_seconds is not None or not settings.save_every:
        return settings.save_seconds or math.inf
    seconds = max(100 * cost.work, 60)
    seconds = 2 * seconds if has_copy else min(seconds, _young(cost.work, age))
    return max(min(seconds, 1800), 2 * cost.duration)


def copy_interval(cost: float, age: float) -> float:
    """The seconds between in-memory checkpoints. They take 0.5% of the time, and after faults as Young's rule says."""
    return min(max(200 * cost, 5), _young(cost, age))


def _young(cost: float, age: float) -> float:
    """The interval that loses the least time to checkpoints and to faults, at the rate at which those have come."""
    return math.sqrt(2 * cost * age / current.restarts) if current.restarts else math.inf


def _stop(signals: list[float], late: list[float]) -> StopRequested | None:
    return StopRequested(int(max(signals))) if any(signals) or any(late) else None
