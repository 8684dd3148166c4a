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
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from drivetrain.activity import current

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = sys.prefix, sys.base_prefix, "<"


@dataclass(frozen=True)
class Status:
    rank: int
    host: str
    moves: int  # how often it was seen to have moved
    beats: int  # how often it was looked at
    doing: str  # the phase and the step
    place: str  # a file and line
    waits: str  # the operation that it waits in, if that involves other ranks


def interval(timeout: float) -> float:
    """Seconds between looks."""
    return min(timeout / 10, 1) if timeout else 1


@contextmanager
def observed(rank: int, timeout: float, report: Callable[[Status], None]) -> Iterator[None]:
    """Reports on the calling thread at every interval."""
    thread, ended, host = threading.get_ident(), threading.Event(), socket.gethostname()
    current.step = 0

    def observe() -> None:
        moves, beats, before = 0, 0, None
        while not ended.wait(interval(timeout) if beats else 0):
            position, place, waits = _look(thread, before)
            moves, beats, before = moves + (position != before), beats + 1, position
            doing = f"{current.phase} of step {current.step}" if current.step else current.phase
            report(Status(rank, host, moves, beats, doing, place, waits))

    threading.Thread(target=observe, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _look(thread: int, before: Any) -> tuple[Any, str, str]:
    stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    position: Any = current.calls, () if current.foreign else [(id(frame), frame.f_lasti) for frame in stack]
    if not current.foreign and any("huggingface_hub" in frame.f_code.co_filename for frame in stack):
        position = object()  # a download runs in other threads, and has timeouts of its own
    return position, _place(stack), _operation(stack) if position == before else ""


def _place(stack: list[FrameType]) -> str:
    """The innermost line that is the user's or ours, and no mere wrapper."""
    for frame in stack:
        path, function = Path(frame.f_code.co_filename), frame.f_code.co_name
        if path.is_relative_to(_PACKAGE) and path.name not in ("group.py", "activity.py"):
            return f"{path.relative_to(_PACKAGE.parent)}:{frame.f_lineno} ({function})"
        if not path.is_relative_to(_PACKAGE) and not str(path).startswith(_LIBRARIES):
            return f"{path}:{frame.f_lineno} ({function})"
    return "an unknown line"


def _operation(stack: list[FrameType]) -> str:
    """From torch's flight recorder, which misses messages between two ranks."""
    if not dist.is_initialized():
        return ""
    dumps = [getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace")]
    for dump in filter(None, dumps):
        for entry in pickle.loads(dump(True, False, True)).get("entries", []):
            if not entry["retired"]:
                name, group = entry["profiling_name"].rpartition(":")[2], entry["process_group"][1]
                return f"{name} among {'all ranks' if group == 'default_pg' else f'its {group} group'}"
    names = {frame.f_code.co_name for frame in stack[:5]}
    return "a message to or from another rank" if names & {"send", "recv", "settle"} and not current.foreign else ""
