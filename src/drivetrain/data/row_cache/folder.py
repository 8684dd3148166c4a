"""A user's own folder in `data.cache`: finding, adding and evicting its files.

It needs no lock. Each file is written under a name of its own and never changed, so two runs that want the same rows
at the same time at worst both tokenise them.
"""

import errno
import json
import os
import secrets
import stat
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from drivetrain.data.row_cache.entry import Damaged, Entry

_PARTIAL = ".partial"
ONCE = "once"
"""What stands for the key in the name of an entry that no later start can use."""
_TOUCH_SECONDS = 300
IN_USE_SECONDS = 3600
"""A file that was touched this lately is not evicted. On NFS, deleting one takes it from other hosts' readers."""
_BLOCK = 4096  # what even the smallest file takes

_open_entries = weakref.WeakSet[Entry]()
_toucher: list[threading.Thread] = []


class Draft:
    """A file that is being written, and that only its owner can read."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{secrets.token_hex(8)}{_PARTIAL}"
        self.file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")

    def publish(self, name: str) -> str:
        with self.file:
            self.file.flush()
            os.fsync(self.file.fileno())
        return self.path.rename(self.path.with_name(name)).name

    def discard(self) -> None:
        """Deletes it, unless it has been published."""
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            self.file.close()
        with suppress(OSError):
            self.path.unlink()


class RowFolder:
    """The folder of a user's tokenised rows, and of small facts about them."""

    def __init__(self, root: Path, gib: float) -> None:
        """It raises `OSError` unless the folder can be had, and be kept from other users."""
        self.path, self.limit = root / f"rows-{os.getuid()}", gib * 2**30
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.getuid():
            with tempfile.TemporaryFile(dir=self.path) as ours:  # a file server may know us by another id
                if os.fstat(ours.fileno()).st_uid != status.st_uid:
                    raise PermissionError(errno.EACCES, "it belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)
            if self.path.stat().st_mode & 0o077:
                raise PermissionError(errno.EACCES, "it cannot be kept from other users")

    def names(self) -> list[str]:
        """Those of its files. Listing them also makes NFS show what another host has just written."""
        try:
            return sorted(path.name for path in self.path.iterdir())
        except OSError:
            return []

    def open(self, name: str) -> Entry | None:
        """An entry, which counts as in use for as long as it is open. A damaged one is deleted."""
        try:
            entry = Entry(os.open(self.path / name, os.O_RDONLY), self.path / name)
        except Damaged:
            self.delete(name)
            return None
        except OSError:
            return None
        _keep_in_use(entry)
        return entry

    def delete(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def recall(self, name: str) -> Any:
        """The value that `remember` was given, or None."""
        with suppress(OSError, ValueError):
            value = json.loads((self.path / f"{name}.json").read_bytes())
            with suppress(OSError):
                os.utime(self.path / f"{name}.json")
            return value
        return None

    def remember(self, name: str, value: Any) -> None:
        """Keeps a small value, if there is room for it."""
        with suppress(OSError):
            draft = Draft(self.path)
            try:
                draft.file.write(json.dumps(value).encode())
                draft.publish(f"{name}.json")
            finally:
                draft.discard()

    def evict(self) -> None:
        """Deletes what no run can use any more, and the least recently used files that are beyond the limit."""
        files: dict[str, os.stat_result] = {}
        for name in self.names():
            with suppress(OSError):
                files[name] = (self.path / name).lstat()
        sizes = {name: max(status.st_size, _BLOCK) for name, status in files.items() if stat.S_ISREG(status.st_mode)}
        idle = [name for name in sizes if files[name].st_mtime < time.time() - IN_USE_SECONDS]
        total = sum(sizes.values())
        useless = {name for name in idle if name.endswith(_PARTIAL) or name.startswith(ONCE)}
        for name in sorted(idle, key=lambda name: (name not in useless, files[name].st_mtime)):
            if total > self.limit or name in useless:
                self.delete(name)
                total -= sizes[name]


def _keep_in_use(entry: Entry) -> None:
    """Touches an entry now, and from a thread for as long as it is open."""
    _touch(entry)
    _open_entries.add(entry)
    if not (_toucher and _toucher[0].is_alive()):  # a fork has lost it
        _toucher[:] = [threading.Thread(target=_touch_forever, name="rows in use", daemon=True)]
        _toucher[0].start()


def _touch(entry: Entry) -> None:
    with suppress(OSError):
        os.utime(entry.descriptor)


def touch_open_entries() -> None:
    with suppress(RuntimeError):  # another is being opened, and the next turn comes soon enough
        for entry in list(_open_entries):
            _touch(entry)


def _touch_forever() -> None:
    while not threading.Event().wait(_TOUCH_SECONDS):
        touch_open_entries()
