"""What every launched rank does: join the others, run the job, and tell the launcher how that goes."""

import logging
import pickle
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from huggingface_hub.utils.tqdm import disable_progress_bars

from drivetrain.activity import current
from drivetrain.console import log
from drivetrain.engine.hardware import collective_backend, use_device
from drivetrain.errors import DrivetrainError, InputError, RankLost, RetryableError, RunError, first_line
from drivetrain.launch.supervision.names import RankName, plain_name
from drivetrain.launch.supervision.status import observed
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import COLLECTIVE_TIMEOUT, Mesh, allow_connections
from drivetrain.training.monitoring.progress import display

Result = TypeVar("Result")
Job = Callable[[Mesh], Result]
Event = tuple[Any, ...]
"""A kind, and its arguments."""

PRELOADED = ["drivetrain.launch.start", "transformers.models.auto.tokenization_auto"]
"""Imported once, in the process that ranks are forked from."""
FOR_FSDP = ["torch.distributed.fsdp", "torch._dynamo"]
"""Likewise, if the weights are sharded. Each restart would spend seconds on them."""


@dataclass(frozen=True)
class Failure:
    """The error with which a rank's job has ended."""

    rank: int
    host: str
    error: DrivetrainError
    ours: bool  # raised as a DrivetrainError; otherwise made from another exception, with a message that names the rank


@dataclass(frozen=True)
class RankTask:
    """What a launcher tells the ranks of one attempt."""

    job: Job[Any]
    timeout: float
    result_rank: int = 0  # the rank whose result it wants
    name: RankName = plain_name
    memory_files: dict[int, str] = field(default_factory=dict)  # by rank
    log_level: int = field(default_factory=log.getEffectiveLevel)
    history: tuple[float, int] = field(default_factory=lambda: (current.began, current.restarts))


@dataclass(frozen=True)
class ProcessGroupSpec:
    """What a rank needs to know to join the others."""

    dims: ParallelDims
    device: str  # its type
    threads: int

    def join(self, store: dist.Store, rank: int, index: int) -> Mesh:
        """Initializes the process group through this store, and returns the rank's mesh on the device of that index."""
        torch.set_num_threads(self.threads)
        allow_connections(self.dims)
        device = use_device(self.device, index)
        here = f"ranks on {socket.gethostname()}"
        store.add(here, 1)
        if not dist.is_initialized():
            backend, size = collective_backend(self.device), self.dims.processes
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        mesh = Mesh.of_process_group(device, self.dims)
        current.ranks_on_host = store.add(here, 0)  # all have connected, so all have counted themselves
        return mesh


@contextmanager
def silence() -> Iterator[None]:
    """Switches off logs, warnings and progress bars, for the ranks that would repeat what rank 0 says."""
    before = logging.root.manager.disable
    logging.disable()
    disable_progress_bars()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def serve(task: RankTask, rank: int, mesh: Callable[[], Mesh], send: Callable[[Event], None]) -> bool:
    """Runs a rank's job, and sends the launcher its events. The last is `done` or `failed`."""
    log.handlers = [_LogRelay(send)]
    log.setLevel(task.log_level)
    display.set(lambda *arguments: _ProgressRelay(send, arguments))
    current.stepped = lambda: send(("step", rank, current.step))
    (current.began, current.restarts), current.stoppable = task.history, False
    current.memory_file = task.memory_files.get(rank)
    try:
        with silence() if rank else nullcontext(), observed(rank, task.timeout, lambda now: send(("status", now))):
            result = task.job(mesh())
        ending: Event = "done", rank, result if rank == task.result_rank else None
    except BaseException as error:
        ending = "failed", _failure(rank, task.name(rank), error)
    with suppress(OSError, AttributeError):
        sys.stdout.flush()  # a reward function may have printed
    send(ending)
    return ending[0] == "done"


def lost_peer(name: str, error: BaseException) -> RankLost | None:
    """A `RankLost` if this error means that a connection to another rank broke, and otherwise None."""
    if not isinstance(error, dist.DistNetworkError | dist.DistStoreError) and "gloo/transport" not in str(error):
        return None
    cause = first_line(error).rpartition("] ")[2].partition(". ")[0]
    return RankLost(f"{name} on {socket.gethostname()} lost another rank, whose own error says why ({cause})")


def _failure(rank: int, name: str, error: BaseException) -> Failure:
    """The exception that is being handled, as a `Failure` for the launcher."""
    host = socket.gethostname()
    if isinstance(error, DrivetrainError):
        return Failure(rank, host, error.saying(str(error)), True)
    # A device or the network fails with one of these. Any other is a bug, and would come again.
    kind = RetryableError if isinstance(error, RuntimeError | OSError) else RunError
    told = kind(f"{name} on {host} failed:\n{traceback.format_exc().rstrip()}")
    return Failure(rank, host, lost_peer(name, error) or told, False)


class _LogRelay(logging.Handler):
    """Forwards a rank's log records to the launcher."""

    def __init__(self, send: Callable[[Event], None]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(("log", record.levelno, record.getMessage()))


class _ProgressRelay:
    """A progress display that forwards its calls to the launcher, which draws the bar."""

    def __init__(self, send: Callable[[Event], None], arguments: tuple[Any, ...]) -> None:
        self.send, self.arguments = send if log.isEnabledFor(logging.INFO) else lambda event: None, arguments

    def __enter__(self) -> Self:
        self.send(("open", *self.arguments))
        return self

    def __exit__(self, *error: object) -> None:
        self.send(("close",))

    def update(self, *arguments: Any) -> None:
        self.send(("update", *arguments))


class PickledJob:
    """A job that workers can load though its functions are in a script or a notebook, which they never run."""

    def __init__(self, job: Job) -> None:
        try:
            self.pickled = cloudpickle.dumps(job)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"a function of yours cannot be sent to the workers ({first_line(error)}); "
                "put it in a file, and give file.py:name"
            ) from None

    def __call__(self, mesh: Mesh) -> Any:
        return pickle.loads(self.pickled)(mesh)
