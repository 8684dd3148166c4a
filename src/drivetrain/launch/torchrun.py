"""Running under torchrun: this process is one of the ranks that it started."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from drivetrain import errors
from drivetrain.activity import current
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.engine.hardware import available_cores, wants_cuda
from drivetrain.errors import DrivetrainError, InputError, RetryableError, RunError
from drivetrain.launch.forked_worker import ForkedWorker, can_fork
from drivetrain.launch.rank import Event, Job, ProcessGroupSpec, Result, lost_peer
from drivetrain.launch.supervision.restarts import Restarts, SingleAttempt
from drivetrain.launch.supervision.status import Status, interval
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.launch.supervision.watchdog import guarded
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import Mesh

_VARIABLES = "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
_ARRIVAL_SECONDS = 20  # for all agents to have heard of a failure, and to have ended their ranks


def world_size() -> int | None:
    """The world size that torchrun has set, or None if this process runs alone."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size > 1 and (missing := [name for name in _VARIABLES if name not in os.environ]):
        raise InputError(f"WORLD_SIZE is {size}, but {missing[0]} is not set; start the processes with torchrun")
    return size if size > 1 else None


def is_nonzero_rank() -> bool:
    """Whether torchrun started this process as a rank other than 0."""
    return bool(world_size() and int(os.environ["RANK"]))


def run(job: Job[Result], dims: ParallelDims, config: LaunchedConfig, attempts: SingleAttempt) -> Result:
    """Runs the job as this rank. Where it can fork, the rank runs in a child, so that it can be restarted in place."""
    if config.launch.ray:
        raise InputError("launch.ray starts the workers itself, so run it without torchrun")
    try:
        store, rank, _ = next(dist.rendezvous("env://"))
        # The store outlives a restart, with the addresses of ranks that are gone.
        store = dist.PrefixStore(f"start {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if isinstance(attempts, Restarts) and can_fork():
            agent = _Agent(job, dims, config, store, rank)
            return attempts.run(agent.attempt, lambda: agent.posted_failure)

        def attempt() -> Result:
            exchange = partial(_exchange_status, store.clone(), dims.workers)  # type: ignore[attr-defined]
            with guarded(rank, dims.workers, config.timeout, attempts.record, exchange):
                return job(_mesh(dims, config, store, rank))

        attempts.limit = 0  # only new processes can form new groups
        return attempts.run(attempt, lambda: not rank)
    except RuntimeError as error:
        raise lost_peer(int(os.environ["RANK"]), error) or error from error.__cause__


def _mesh(dims: ParallelDims, config: LaunchedConfig, store: dist.Store, rank: int) -> Mesh:
    local_rank, local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cuda = wants_cuda(config.device)
    if cuda and local_world_size > (gpus := torch.cuda.device_count()):
        raise InputError(f"torchrun started {local_world_size} processes on this node, which has {gpus} GPUs")
    threads = config.launch.cpus or max(1, available_cores() // local_world_size)
    return ProcessGroupSpec(dims, cuda, threads).join(store, rank, local_rank)


class _Agent:
    """One of torchrun's processes, which supervises a forked rank. The first to see a failure posts it for all."""

    def __init__(self, job: Job, dims: ParallelDims, config: LaunchedConfig, store: dist.Store, rank: int) -> None:
        self.job, self.dims, self.config, self.rank, self._root = job, dims, config, rank, store
        self.posted_failure = False
        """Whether the last failure was this one's to post."""

    def attempt(self) -> Any:
        """Runs the rank in a fork. After a failure, all agents raise the one that was posted first."""
        self._store = store = dist.PrefixStore(f"attempt {current.restarts}", self._root)
        self._status: Status | None = None
        self._moves, self._looked, self._done = -1, 0.0, False

        def mesh() -> Mesh:
            return _mesh(self.dims, self.config, store.clone(), self.rank)  # type: ignore[attr-defined]

        with ForkedWorker(self.job, self.config, self.rank, mesh, alone=False) as child:
            try:
                return supervise(self.dims.workers, self.config.timeout, partial(self._poll, child), self.rank)
            except DrivetrainError as error:
                own = json.dumps([self.rank, type(error).__name__, str(error), error.step])
                poster, kind, message, step = json.loads(store.compare_set("failure", "", own))
        self.posted_failure, failure = poster == self.rank, getattr(errors, kind)(message, step=step)
        if not self._all_arrived() and isinstance(failure, RetryableError):
            raise RunError(f"{failure}\nOne of torchrun's processes does not answer, so only it can restart", step=step)
        raise failure

    def _poll(self, child: ForkedWorker) -> list[Event]:
        """The child's events, and now and then those of the other ranks, from the store."""
        events = child.poll()
        for kind, *arguments in events:
            if kind == "status":
                self._status = arguments[0]
            elif kind == "done":
                self._store.append("done", f"{self.rank} ")  # type: ignore[attr-defined]
                self._done = True
        if time.monotonic() > self._looked + (0.1 if self._done else interval(self.config.timeout)):
            # While this rank moves there is no hang, so nothing is needed of the others.
            moves = self._status.moves if self._status else 0
            still, self._moves, self._looked = moves == self._moves, moves, time.monotonic()
            statuses = _exchange_status(self._store, self.dims.workers, self._status, still)
            events += [("status", status) for status in statuses]
            events += self._endings()
        return events

    def _endings(self) -> list[Event]:
        """A `done` event for each other rank that has finished. It raises if one has posted a failure."""
        others = [rank for rank in range(self.dims.workers) if rank != self.rank]
        try:
            if self._store.check(["failure"]):
                raise RunError("another process has posted the failure")
            done = set(map(int, self._store.get("done").split())) if self._store.check(["done"]) else set()
        except dist.DistError:
            if not self._done:
                raise
            done = set(others)  # the store may have been rank 0's, and have gone with it
        return [("done", rank, None) for rank in others if rank in done]

    def _all_arrived(self) -> bool:
        """A barrier with a timeout: whether all agents have heard of the failure and ended their ranks."""
        deadline, arrived = time.monotonic() + _ARRIVAL_SECONDS, 0
        with suppress(dist.DistError):
            arrived = self._store.add("arrived", 1)
            while arrived < self.dims.workers and time.monotonic() < deadline:
                time.sleep(0.1)
                arrived = self._store.add("arrived", 0)
        return arrived == self.dims.workers


def _exchange_status(store: dist.Store, workers: int, status: Status | None, fetch: bool) -> list[Status]:
    """Posts this rank's status and, with `fetch`, returns all ranks'.

    It goes through the store that torchrun's agent holds, which answers even when a rank does not.
    """
    try:
        if status:
            store.set(f"status {status.rank}", json.dumps(asdict(status)))
        keys = [f"status {rank}" for rank in range(workers)] if fetch else []
        keys = keys if not keys or store.check(keys) else [key for key in keys if store.check([key])]
        return [Status(**json.loads(value)) for value in store.multi_get(keys)] if keys else []
    except dist.DistError:  # the agent has gone, and so will the other ranks' answers
        return []
