"""This process as one of the ranks that torchrun started."""

import json
import os
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist

from drivetrain.config.commands import LaunchedConfig
from drivetrain.engine.hardware import available_cores, wants_cuda
from drivetrain.errors import InputError, RunError, first_line
from drivetrain.launch.rank import Job, Result, join
from drivetrain.launch.status import Status
from drivetrain.launch.watchdog import guarded
from drivetrain.parallel.grid import Grid

_VARIABLES = "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"


def world_size() -> int | None:
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size > 1 and (missing := [name for name in _VARIABLES if name not in os.environ]):
        raise InputError(f"WORLD_SIZE is {size}, but {missing[0]} is not set; start the processes with torchrun")
    return size if size > 1 else None


def follows() -> bool:
    return bool(world_size() and int(os.environ["RANK"]))


def run(job: Job[Result], grid: Grid, config: LaunchedConfig) -> Result:
    if config.launch.ray:
        raise InputError("launch.ray starts the workers itself, so run it without torchrun")
    local_rank, neighbours = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (cuda := wants_cuda(config.device)) and neighbours > (gpus := torch.cuda.device_count()):
        raise InputError(f"torchrun started {neighbours} processes on this node, which has {gpus} GPUs")
    torch.set_num_threads(config.launch.cpus or max(1, available_cores() // neighbours))
    try:
        store, rank, _ = next(dist.rendezvous("env://"))
        # The store outlives a restart, with the addresses of ranks that are gone.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        own_connection = store.clone()  # type: ignore[attr-defined]
        with guarded(rank, grid.workers, config.timeout, partial(_trade, own_connection, grid.workers)):
            return job(join(store, rank, grid, torch.device("cuda", local_rank) if cuda else torch.device("cpu")))
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        cause = first_line(error).rpartition("] ")[2].partition(". ")[0]
        raise RunError(f"rank {os.environ['RANK']} lost another rank, whose own error says why ({cause})") from error


def _trade(store: dist.Store, workers: int, status: Status, fetch: bool) -> list[Status]:
    """Through the store that torchrun's agent holds, which answers even when a rank does not."""
    try:
        store.set(f"status {status.rank}", json.dumps(asdict(status)))
        keys = [f"status {rank}" for rank in range(workers)] if fetch else []
        keys = keys if not keys or store.check(keys) else [key for key in keys if store.check([key])]
        return [Status(**json.loads(value)) for value in store.multi_get(keys)] if keys else []
    except dist.DistError:  # the agent has gone, and so will the other ranks' answers
        return []
