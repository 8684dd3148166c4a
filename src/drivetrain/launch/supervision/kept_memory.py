"""Memory that a launcher keeps for its ranks from one attempt to the next, for their in-memory checkpoints.

Each rank has a file that lies in memory and has no name in any folder, so it cannot outlast the job's processes.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_files = ContextVar[dict[int, int] | None]("kept memory", default=None)  # descriptors, by rank


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Within this, `memory_files` gives the same files for every attempt."""
    files: dict[int, int] = {}
    token = _files.set(files)
    try:
        yield
    finally:
        _files.reset(token)
        for descriptor in files.values():
            os.close(descriptor)


def memory_files(ranks: Iterable[int]) -> dict[int, str]:
    """The path by which each of these ranks on this host opens its file. Only Linux has such files."""
    if (files := _files.get()) is None or not hasattr(os, "memfd_create"):
        return {}
    with suppress(OSError):  # a sandbox may forbid them
        for rank in set(ranks) - files.keys():
            files[rank] = os.memfd_create(f"drivetrain rank {rank}")
    return {rank: f"/proc/{os.getpid()}/fd/{descriptor}" for rank, descriptor in files.items()}
