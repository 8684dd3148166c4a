"""Running under torchrun: this process is one of the ranks that it started."""

import math
import os
import socket
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from drivetrain.activity import current
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.engine.hardware import available_cores, device_count, device_type, devices_name
from drivetrain.errors import InputError, RunError, first_line
from drivetrain.launch.forked_worker import can_fork
from drivetrain.launch.network import bind_gloo, outward_address, source_address
from drivetrain.launch.rank import FOR_FSDP, PRELOADED, Job, ProcessGroupSpec, Result, lost_peer
from drivetrain.launch.rendezvous import Meeting, Member, meet
from drivetrain.launch.supervision.board import StatusBoard
from drivetrain.launch.supervision.restarts import Restarts, SingleAttempt
from drivetrain.launch.supervision.store import StoreLost, TimedStore, silence_limit
from drivetrain.launch.supervision.watchdog import START_SECONDS, guarded
from drivetrain.launch.torchrun_agent import Agent
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh

_VARIABLES = "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
_RESTARTS = "TORCHELASTIC_RESTART_COUNT"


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
    rank, name = int(os.environ["RANK"]), dims.rank_name
    join = partial(_mesh, dims, config, rank)
    try:
        meeting = _meet(dims, config.timeout, rank)
        if isinstance(attempts, Restarts) and can_fork([*PRELOADED, *(FOR_FSDP if dims.shards > 1 else ())]):
            agent = Agent(job, config, meeting, rank, name, join)
            return attempts.run(agent.attempt, lambda: agent.records)

        def attempt() -> Result:
            store = meeting.store
            own = TimedStore(store.store.clone(), store.host, store.patience)  # type: ignore[attr-defined]
            board = StatusBoard(own, rank, dims.processes)
            with guarded(rank, dims.processes, config.timeout, attempts.record, name, board):
                result = job(join(store.store))
                if current.command:  # a program of the user's may go on using the group
                    dist.destroy_process_group()  # a gloo thread that frees a tensor as Python exits aborts the process
            return result

        attempts.limit = 0  # only new processes can form new groups
        return attempts.run(attempt, lambda: not rank)
    except StoreLost as lost:
        raise RunError(f"{name(rank)} on {socket.gethostname()} cannot go on: {lost}") from None
    except RuntimeError as error:
        raise lost_peer(name(rank), error) or error from error.__cause__


def _meet(dims: ParallelDims, timeout: float, rank: int) -> Meeting:
    """Connects to the store, waits for the other processes, and chooses the interface by which to reach them."""
    master, host, seconds = os.environ["MASTER_ADDR"], socket.gethostname(), timeout + START_SECONDS
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    except dist.DistError as error:
        where = f"{master}:{os.environ['MASTER_PORT']}"
        raise RunError(f"{host} did not meet the other nodes at {where}: {first_line(error)}") from None
    store.set_timeout(COLLECTIVE_TIMEOUT)  # ranks wait in it as they form a group, and the watchdog times that
    own = Member(rank, host, source_address(master), int(os.environ.get(_RESTARTS) or 0))
    timed = TimedStore(store, master, silence_limit(timeout))
    meeting = meet(timed, own, dims.processes, seconds if timeout else math.inf, dims.rank_name)
    os.environ[_RESTARTS] = str(meeting.restarts)  # all ranks must agree on whether this is a restart
    # On the store's own host, its name may resolve to loopback. There the route to another member tells.
    bind_gloo(outward_address([master, *dict.fromkeys(each.address for each in meeting.members if each.address)]))
    return meeting


def _mesh(dims: ParallelDims, config: LaunchedConfig, rank: int, store: dist.Store) -> Mesh:
    local_rank, local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = device_type(config.device, distributed=True)
    if device != "cpu" and local_world_size > (count := device_count(device)):
        started = f"torchrun started {local_world_size} processes on {socket.gethostname()}"
        raise InputError(f"{started}, which has {count} {devices_name(device)}")
    threads = config.launch.cpus or max(1, available_cores() // local_world_size)
    return ProcessGroupSpec(dims, device, threads).join(store, rank, local_rank)
