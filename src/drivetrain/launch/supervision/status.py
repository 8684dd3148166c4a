"""Where a rank is, as a second thread sees it.

Nothing has to report progress: a rank has moved if its stack is not as it was. A rank that waits for another, or for
its device, stays in one instruction.
"""

import gc
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch
import torch.distributed as dist

from drivetrain.activity import SAVING_THREAD, current
from drivetrain.engine.hardware import FLIGHT_RECORDERS
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import CHECKPOINT_GROUP
from drivetrain.remote.retries import is_awaited

_PACKAGE, _TORCH = Path(__file__).parents[2], str(Path(torch.__file__).parent)
_MEMBERS = {
    "default_pg": "all ranks",
    CHECKPOINT_GROUP: "all ranks",
    "role": "its role's ranks",
    "link": "the first ranks of two roles",
}
_MESSAGE = "a message to or from another rank"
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
    peers: Sequence[int]  # and those ranks: a range if they make one, which keeps a status small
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


def _look(thread: int, before: Any) -> tuple[Any, str, tuple[str, Sequence[int]]]:
    """A value that changes whenever the thread progresses, its line of code, and any collective that it waits in."""
    stack, saving = _stack(thread)
    files = [frame.f_code.co_filename for frame in ([] if current.foreign else stack)]
    position: Any = current.calls, () if current.foreign else [(id(frame), frame.f_lasti) for frame in stack]
    if is_awaited() or any("huggingface_hub" in file for file in files):
        position = object()  # a download runs in other threads, and has timeouts of its own
    elif any("_inductor" in file or file.endswith("cpu/library.py") for file in files):
        position = position, _children_cpu_seconds()  # compilers are other processes
    return position, _place(stack), _operation(saving) if position == before else ("", ())


def _stack(thread: int) -> tuple[list[FrameType], bool]:
    """A thread's stack, under that of any thread whose work it waits for; and whether that is the one that saves."""
    stacks = _all_stacks()
    if not (own := stacks.pop(thread, [])):  # it has ended
        return [], False
    for saver in (each for each in threading.enumerate() if each.name == SAVING_THREAD and each.ident in stacks):
        if current.phase == "saving" and own[0].f_code.co_filename == threading.__file__:  # in `wait` or `join`
            return stacks[saver.ident or 0] + own, True
    if own[0].f_code.co_name == "_engine_run_backward":  # a GPU's runs in a thread of torch's
        own[:0] = (f for stack in stacks.values() if stack[-1].f_code.co_filename.startswith(_TORCH) for f in stack)
    return own, False


def _all_stacks() -> dict[int, list[FrameType]]:
    """Every thread's frames, innermost first.

    Python 3.11 may collect garbage as it makes a frame's object. If that lets the frame's thread return from it
    meanwhile, the process crashes.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        return {ident: [f for f, _ in traceback.walk_stack(top)] for ident, top in sys._current_frames().items()}
    finally:
        if collects:
            gc.enable()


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


def _operation(saving: bool) -> tuple[str, Sequence[int]]:
    """The unfinished collective or message, and its ranks."""
    # The flight recorder is private to torch, and may name a group that is gone. Neither may end the heartbeats.
    with suppress(Exception):
        for entry in _unfinished():
            name, (group, kind) = entry["profiling_name"].rpartition(":")[2], entry["process_group"]
            if (kind == CHECKPOINT_GROUP) != saving:
                continue
            if name == "coalesced":  # a batch of messages, which involves only some of the group
                return _MESSAGE, _compact(comm_stats.peers)
            among = _MEMBERS.get(kind, f"its {kind}")
            handle = dist.distributed_c10d._resolve_process_group(group)
            return f"{name} among {among}", _compact(dist.get_process_group_ranks(handle))
    peers = comm_stats.peers
    return (_MESSAGE if peers else ""), _compact(peers)


def _unfinished() -> Iterator[dict[str, Any]]:
    """The flight recorder's entries for operations that are under way, oldest first.

    Gloo records no messages between two ranks. NCCL does, but of a batch it retires only the entry for the whole.
    """
    dumps = (getattr(torch._C._distributed_c10d, name, None) for name in FLIGHT_RECORDERS)
    for dump in filter(None, dumps) if dist.is_initialized() else ():
        for entry in pickle.loads(dump(True, False, True)).get("entries", []):
            is_part = entry.get("is_p2p") and not entry["profiling_name"].endswith("coalesced")
            if not (entry["retired"] or is_part):
                yield entry


def _compact(ranks: Sequence[int]) -> Sequence[int]:
    """The same ranks, as a range if they are evenly spaced."""
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] or 1) if len(ranks) > 2 else ()
    return spaced if list(spaced) == list(ranks) else tuple(ranks)
