"""Where a rank is, as a second thread sees it.

Nothing has to report progress: a rank has moved if its stack is not as it was. A rank that waits for another, or for
its device, stays in one instruction.
"""

import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch
import torch.distributed as dist

from drivetrain.activity import SAVING_THREAD, current
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import CHECKPOINT_GROUP

_PACKAGE, _TORCH = Path(__file__).parents[2], str(Path(torch.__file__).parent)
_LIBRARIES = sys.prefix, sys.base_prefix, "<"


@dataclass(frozen=True)
class Status:
    """One rank's heartbeat: whether it has moved, where it is, and what it waits for."""

    rank: int
    host: str
    moves: int  # how often it was seen to have moved
    heartbeats: int  # how often it was looked at
    doing: str  # the phase and the step
    place: str  # a file and line
    waits: str  # the operation that it waits in, if that involves other ranks
    peers: list[int]  # and those ranks
    step: int
    quits: int  # a signal that came before there was anything to save


def interval(timeout: float) -> float:
    """The seconds between heartbeats."""
    return min(timeout / 10, 1) if timeout else 1


@contextmanager
def observed(rank: int, timeout: float, report: Callable[[Status], None]) -> Iterator[None]:
    """Watches the calling thread from another, which passes its status to `report` at every interval."""
    thread, ended, host = threading.get_ident(), threading.Event(), socket.gethostname()
    current.step = 0

    def observe() -> None:
        moves, heartbeats, before = 0, 0, None
        while not ended.wait(interval(timeout) if heartbeats else 0):
            position, place, (waits, peers) = _look(thread, before)
            moves, heartbeats, before = moves + (position != before), heartbeats + 1, position
            step = f"step {current.step}" if current.step else ""
            doing = " of ".join(filter(None, (current.phase, step))) or "set-up"
            quits = 0 if current.stoppable else current.stop
            report(Status(rank, host, moves, heartbeats, doing, place, waits, peers, current.step, quits))

    threading.Thread(target=observe, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _look(thread: int, before: Any) -> tuple[Any, str, tuple[str, list[int]]]:
    """A value that changes whenever the thread progresses, its line of code, and any collective that it waits in."""
    stack, saving = _stack(thread)
    files = [frame.f_code.co_filename for frame in ([] if current.foreign else stack)]
    position: Any = current.calls, () if current.foreign else [(id(frame), frame.f_lasti) for frame in stack]
    if any("huggingface_hub" in file for file in files):
        position = object()  # a download runs in other threads, and has timeouts of its own
    elif any("_inductor" in file or file.endswith("cpu/library.py") for file in files):
        position = position, _children_cpu_seconds()  # compilers are other processes
    return position, _place(stack), _operation(saving) if position == before else ("", [])


def _stack(thread: int) -> tuple[list[FrameType], bool]:
    """A thread's stack, under that of any thread whose work it waits for; and whether that is the one that saves."""
    stacks = {ident: [frame for frame, _ in traceback.walk_stack(top)] for ident, top in sys._current_frames().items()}
    own = stacks.pop(thread)
    for saver in (each for each in threading.enumerate() if each.name == SAVING_THREAD and each.ident in stacks):
        if current.phase == "saving" and own[0].f_code.co_name == "wait":
            return stacks[saver.ident or 0] + own, True
    if own[0].f_code.co_name == "_engine_run_backward":  # a GPU's runs in a thread of torch's
        own[:0] = (f for stack in stacks.values() if stack[-1].f_code.co_filename.startswith(_TORCH) for f in stack)
    return own, False


def _children_cpu_seconds() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += child.cpu_times().user
    return round(seconds, 1)


def _place(stack: list[FrameType]) -> str:
    """The innermost line that is the user's or ours, and no mere wrapper."""
    for frame in stack:
        path, function = Path(frame.f_code.co_filename), frame.f_code.co_name
        if path.is_relative_to(_PACKAGE) and path.name not in ("group.py", "comm_stats.py", "activity.py"):
            return f"{path.relative_to(_PACKAGE.parent)}:{frame.f_lineno} ({function})"
        if not path.is_relative_to(_PACKAGE) and not str(path).startswith(_LIBRARIES):
            return f"{path}:{frame.f_lineno} ({function})"
    return "an unknown line"


def _operation(saving: bool) -> tuple[str, list[int]]:
    """The unfinished collective and its ranks. Torch's flight recorder has all but messages between two ranks."""
    if not dist.is_initialized():
        return "", []
    dumps = [getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace")]
    for record in (pickle.loads(dump(True, False, True)) for dump in dumps if dump):
        for entry in record.get("entries", []):
            name, (group, kind) = entry["profiling_name"].rpartition(":")[2], entry["process_group"]
            if not entry["retired"] and (kind == CHECKPOINT_GROUP) == saving:
                among = "all ranks" if kind in ("default_pg", CHECKPOINT_GROUP) else f"its {kind}"
                handle = dist.distributed_c10d._resolve_process_group(group)
                return f"{name} among {among}", dist.get_process_group_ranks(handle)
    return ("a message to or from another rank" if comm_stats.peers else ""), list(comm_stats.peers)
