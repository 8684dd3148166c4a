"""Ranks as processes on this machine, forked from one that has done the imports. They listen on loopback only."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch.distributed as dist

from drivetrain.config.recipe import DecodingConfig, LaunchedConfig
from drivetrain.console import plural
from drivetrain.engine.hardware import available_cores, device_count, device_type, devices_name
from drivetrain.errors import InputError
from drivetrain.launch.forked_worker import can_fork
from drivetrain.launch.process import DYING_SECONDS, Pipes, RpcHandler, wait_to_be_ended, work
from drivetrain.launch.rank import FOR_FSDP, PRELOADED, Event, Job, PickledJob, ProcessGroupSpec, RankTask, Result
from drivetrain.launch.supervision.kept_memory import memory_files
from drivetrain.launch.supervision.restarts import Restarts, SingleAttempt
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.launch.supervision.watchdog import descendants, kill
from drivetrain.parallel.dims import ParallelDims

MOST_WORKERS = 64  # or one per core, if that is more
SHARE_GPUS = "DRIVETRAIN_SHARE_GPUS"
"""With this variable set to 1, workers take the GPUs in turn. That tries a layout over NCCL, but not its speed."""


def run(
    job: Job[Result], dims: ParallelDims, config: LaunchedConfig, attempts: SingleAttempt, rpc_handler: RpcHandler
) -> Result:
    """Runs the job on new processes. `rpc_handler` serves rank 0's calls of `ask_launcher`."""
    device = device_type(config.device, distributed=True)
    group_spec = ProcessGroupSpec(dims, device, cores_each(dims, config, device))
    modules = [*PRELOADED, __name__, *(FOR_FSDP if dims.shards > 1 else ())]
    multiprocessing.set_forkserver_preload([*modules, "drivetrain.launch.forkserver"])
    forks = isinstance(attempts, Restarts) and can_fork(modules)  # that saves importing everything a second time
    sent = job if forks else PickledJob(job)

    def attempt() -> Result:
        task = RankTask(sent, config.timeout, name=dims.rank_name, memory_files=memory_files(range(dims.workers)))
        return _attempt(task, group_spec, config, forks, rpc_handler)

    return attempts.run(attempt)


def _attempt(
    task: RankTask, group_spec: ProcessGroupSpec, config: LaunchedConfig, forks: bool, rpc_handler: RpcHandler
) -> Any:
    """Starts a process for each rank, supervises them, and returns rank 0's result."""
    context: Any = multiprocessing.get_context("fork" if forks else "forkserver")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    pipes, ranks = Pipes([], config, task.name), list[Any]()
    firsts = [0, *(own[0] for own in group_spec.dims.role_ranks.values())]  # the user's code runs on these

    def poll() -> list[Event]:
        pipes.tend(*(ranks[rank].pid for rank in firsts))
        ended = [(rank, process.exitcode) for rank, process in enumerate(ranks) if process.exitcode is not None]
        readers: list[Any] = wait(pipes.ends, 0 if ended else 0.1)
        events = [reader.recv() for reader in readers]
        for event in events:
            if event[0] == "ask" and rpc_handler:
                pipes.ends[0].send(cloudpickle.dumps(rpc_handler(pickle.loads(event[1]))))
        silent = [(rank, code) for rank, code in ended if not pipes.ends[rank].poll()]  # its last words come first
        return events + [pipes.death(*each) for each in silent if all(event[0] == "status" for event in events)]

    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="drivetrain-")), "store")
        for rank in range(group_spec.dims.processes):
            ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
            pipes.ends.append(ours)
            arguments = task, group_spec, rank, store, theirs, list(pipes.ends) if forks else [], environment
            process = context.Process(target=_main, args=arguments)
            with nullcontext() if forks else _hidden_script():
                process.start()
            ranks.append(process)
        stack.callback(_end, ranks, pipes)
        return supervise(len(ranks), config.timeout, poll, name=task.name)


def cores_each(dims: ParallelDims, config: LaunchedConfig, device: str) -> int:
    """The cores for each worker. It refuses more workers than this machine can take."""
    if device != "cpu" and dims.processes > (count := device_count(device)) and os.environ.get(SHARE_GPUS) != "1":
        flag = "--device" if isinstance(config, DecodingConfig) else "--train.device"
        raise InputError(
            f"this layout needs {dims.processes} {devices_name(device)}, and this machine has {count}; "
            f"use fewer workers, torchrun or launch.ray, or try the layout with {flag} cpu"
        )
    if dims.processes > (most := max(MOST_WORKERS, available_cores())):
        raise InputError(f"this layout has {plural(dims.processes, 'worker')}, and one machine takes at most {most}")
    return config.launch.cpus or max(1, available_cores() // dims.processes)


def _main(
    task: RankTask,
    group_spec: ProcessGroupSpec,
    rank: int,
    store: Path,
    pipe: Connection,
    inherited: list[Connection],
    environment: dict[str, str],
) -> None:
    """The entry point of a rank's process."""
    for end in inherited:  # or the launcher's exit would not close them
        end.close()
    os.environ.update(environment)
    workers = group_spec.dims.processes
    gpus = workers if group_spec.device == "cpu" else device_count(group_spec.device)
    if workers > gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"drivetrain-{rank}", NCCL_IB_DISABLE="1")
    work(task, rank, lambda: group_spec.join(dist.FileStore(str(store), workers), rank, rank % gpus), pipe)
    wait_to_be_ended()


def _end(ranks: list[Any], pipes: Pipes) -> None:
    """Kills the ranks and any processes that they started, and waits for them to go."""
    helpers = [helper for process in ranks if process.is_alive() for helper in descendants(process.pid)]
    for process in ranks:
        process.kill()
    kill([*helpers, *pipes.helpers])
    deadline = time.monotonic() + DYING_SECONDS
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))


@contextmanager
def _hidden_script() -> Iterator[None]:
    """Hides `__main__` from multiprocessing, or each rank would run the caller's script again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
