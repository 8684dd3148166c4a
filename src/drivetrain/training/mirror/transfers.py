"""The parts of a run folder that are mirrored, and moving several files at once."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from drivetrain.remote.retries import MIRRORING
from drivetrain.training.mirror.index import CHECKPOINT, COLD_START, EXPORT

_THREADS = 4


def local_folders(run: Path) -> list[str]:
    """The names of a run folder's checkpoints and exports."""
    paths = (*run.glob("*"), *run.glob("checkpoints/*"), *run.glob(f"{COLD_START}checkpoints/*"))
    names = (path.relative_to(run).as_posix() for path in paths if path.is_dir())
    return sorted(name for name in names if EXPORT.fullmatch(name) or CHECKPOINT.fullmatch(name))


def local_files(folder: Path, pattern: re.Pattern[str]) -> dict[str, tuple[int, int]]:
    """The size and time of each file in and below a folder whose name matches."""
    named = ((path.relative_to(folder).as_posix(), path) for path in folder.rglob("*"))
    found = {name: path.stat() for name, path in named if pattern.fullmatch(name) and path.is_file()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in sorted(found.items())}


def in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """Transfers a few files at a time, until the first error. Unlike a pool's, its threads never hold up an exit."""
    waiting, errors = deque(names), list[Exception]()

    def work() -> None:
        while not errors:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            try:
                transfer(name)
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=work, name=MIRRORING, daemon=True) for _ in range(min(_THREADS, len(waiting)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
