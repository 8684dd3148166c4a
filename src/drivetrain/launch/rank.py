"""What every launched rank does: join the others, run the job, and tell the launcher how that goes."""

import logging
import socket
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from huggingface_hub.utils.tqdm import disable_progress_bars

from drivetrain.console import log
from drivetrain.errors import DrivetrainError
from drivetrain.launch.status import observed
from drivetrain.parallel.grid import Grid
from drivetrain.parallel.mesh import PATIENCE, Mesh
from drivetrain.run.progress import display

Result = TypeVar("Result")
Job = Callable[[Mesh], Result]
Event = tuple[Any, ...]
"""A kind, and its arguments."""


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    error: DrivetrainError | str  # a traceback, if it was not one of ours


@dataclass(frozen=True)
class Assignment:
    """All that a launcher tells its ranks in common."""

    job: Job[Any]
    grid: Grid
    cuda: bool
    threads: int
    log_level: int
    timeout: float


def join(store: dist.Store, rank: int, grid: Grid, device: torch.device) -> Mesh:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=grid.workers, timeout=PATIENCE)
    return Mesh.of_process_group(device, grid)


@contextmanager
def silence() -> Iterator[None]:
    """For all ranks but the first, which says the same things."""
    before = logging.root.manager.disable
    logging.disable()
    disable_progress_bars()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def serve(
    task: Assignment, rank: int, gpu: int, store: Callable[[], dist.Store], send: Callable[[Event], None]
) -> None:
    """Ends with a `done` or `failed` event. The process should then stay, or its peers would fail for losing it."""
    log.handlers = [_LogRelay(send)]
    log.setLevel(task.log_level)
    display.set(lambda *arguments: _ProgressRelay(send, arguments))
    torch.set_num_threads(task.threads)
    try:
        with silence() if rank else nullcontext(), observed(rank, task.timeout, lambda now: send(("status", now))):
            device = torch.device("cuda", gpu) if task.cuda else torch.device("cpu")
            result = task.job(join(store(), rank, task.grid, device))
            send(("done", rank, None if rank else result))
    except DrivetrainError as error:
        send(("failed", Failure(rank, socket.gethostname(), type(error)(str(error)))))
    except BaseException:
        send(("failed", Failure(rank, socket.gethostname(), traceback.format_exc().rstrip())))


class _LogRelay(logging.Handler):
    def __init__(self, send: Callable[[Event], None]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(("log", record.levelno, record.getMessage()))


class _ProgressRelay:
    def __init__(self, send: Callable[[Event], None], arguments: tuple[Any, ...]) -> None:
        self.send, self.arguments = send if log.isEnabledFor(logging.INFO) else lambda event: None, arguments

    def __enter__(self) -> Self:
        self.send(("open", *self.arguments))
        return self

    def __exit__(self, *error: object) -> None:
        self.send(("close",))

    def update(self, *arguments: Any) -> None:
        self.send(("update", *arguments))
