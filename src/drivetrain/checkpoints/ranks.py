"""Work on files that several ranks share: writes that fail on all alike, and the checksums of a model's weights."""

import socket
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from drivetrain import storage
from drivetrain.data.ranks import Ranks
from drivetrain.errors import RunError

Result = TypeVar("Result")
_Stamp = tuple[int, int] | None
_helpers: ContextVar[Ranks | None] = ContextVar("helpers", default=None)


def on_all_ranks(ranks: Ranks, destination: Path, action: Callable[[], Any]) -> list[Any]:
    """Runs a write on every rank and all_gathers the results. If it fails on any rank, all raise that error."""
    try:
        with storage.writing(destination):
            result = action()
    except RunError as error:
        where = f"rank {ranks.rank} on {socket.gethostname()}: " if ranks.size > 1 else ""
        result = RunError(f"{where}{error}")
    results = ranks.all_gather_object(result)
    if failures := [each for each in results if isinstance(each, RunError)]:
        raise failures[0]
    return results


def with_shared_hashing(ranks: Ranks, function: Callable[[], Result]) -> Result:
    """Calls a function on rank 0, and gives all ranks its result. Meanwhile the others share its `checksums`."""
    if ranks.rank:
        while True:
            message: Any = ranks.all_gather_object(None)[0]
            files, result = message
            if files is None:
                return result
            _hash_together(ranks, files)
    previous = _helpers.set(ranks)
    try:
        result = function()
    finally:
        _helpers.reset(previous)
    ranks.all_gather_object((None, result))
    return result


def checksums(files: list[Path]) -> list[str]:
    """Each file's SHA-256."""
    ranks, found = _helpers.get(), {}
    if ranks and ranks.size > 1 and len(files) > 1:
        stamped = {file.absolute(): _stamp(file) for file in files}
        ranks.all_gather_object((stamped, None))
        found = _hash_together(ranks, stamped)
    return [found.get(file.absolute()) or storage.checksum(file) for file in files]


def _hash_together(ranks: Ranks, files: dict[Path, _Stamp]) -> dict[Path, str]:
    """The checksums of rank 0's files. Another host may have other files at those paths, and is then left out."""
    sees_them = ranks.all_gather_object(all(_stamp(file) == stamp for file, stamp in files.items()))
    able, mine = [rank for rank, sees in enumerate(sees_them) if sees], {}
    for file in list(files)[able.index(ranks.rank) :: len(able)] if ranks.rank in able else ():
        try:
            mine[file] = storage.checksum(file)
        except OSError:  # rank 0 tries it, and says what is wrong
            continue
    return {file: digest for found in ranks.all_gather_object(mine) for file, digest in found.items()}


def _stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
