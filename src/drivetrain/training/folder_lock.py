"""The lock that keeps a second job out of a run folder, on this host or on another."""

import fcntl
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from drivetrain.activity import pause
from drivetrain.errors import InputError

LOCK_FILE, HOLDER_FILE = ".lock", ".holder"

_HEARTBEAT_SECONDS = 0.5
_STALE_SECONDS = 5  # without a heartbeat, after which the holder is taken for dead
_POLL_SECONDS = 0.1
_HELD: set["FolderLock"] = set()


class FolderLock:
    """An exclusive lock on a folder, which ends with its process.

    It is a `flock` on a regular file, since NFS keeps one on a folder local to the client. Some mounts keep every
    lock local (`nolock`, Lustre's `localflock`) or have none, so the holder also names itself in a second file, and
    keeps touching that.
    """

    def __init__(self, path: Path, patience: float = 0) -> None:
        """Takes the lock. `patience` is the seconds to wait for a process that is being ended."""
        self.path = path
        self._folder = os.open(path, os.O_RDONLY)  # it may be renamed while it is held
        self._descriptors = [self._folder]
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None
        _HELD.add(self)
        deadline = time.monotonic() + patience
        try:
            excludes_this_host = self._flock(deadline)
            self._become_holder(excludes_this_host, deadline)
        except OSError:  # the folder cannot be written to, and the first real write will say so
            pass
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._heartbeat and self._descriptors:
            self._released.set()
            self._heartbeat.join()
            with suppress(OSError):
                if self._holder() in (_own_name(), ""):
                    os.unlink(HOLDER_FILE, dir_fd=self._folder)
        self._close()

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        _HELD.discard(self)

    def _open(self, name: str, flags: int) -> int:
        """Opens a file in the folder for as long as the lock lasts. NFS locks only what is open for writing."""
        self._descriptors.append(os.open(name, os.O_RDWR | os.O_CREAT | flags, 0o666, dir_fd=self._folder))
        return self._descriptors[-1]

    def _flock(self, deadline: float) -> bool:
        """Takes the `flock`, and returns whether the file system has such locks."""
        file = self._open(LOCK_FILE, os.O_NOFOLLOW)
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise self._refusal() from None
                pause(_POLL_SECONDS)
            except OSError:
                return False

    def _become_holder(self, excludes_this_host: bool, deadline: float) -> None:
        """Creates the holder's file, in the place of any that a dead process has left, and starts the heartbeat."""
        while True:
            try:
                file = self._open(HOLDER_FILE, os.O_EXCL)
                break
            except FileExistsError:
                was_here = self._holder().endswith(f" on {socket.gethostname()}")
                if (was_here and excludes_this_host) or self._is_stale():
                    with suppress(FileNotFoundError):
                        os.unlink(HOLDER_FILE, dir_fd=self._folder)
                elif self._last_heartbeat() is not None and time.monotonic() >= deadline:
                    raise self._refusal() from None
        self._heartbeat = threading.Thread(target=self._beat, args=(file,), name="lock", daemon=True)
        self._heartbeat.start()
        os.write(file, _own_name().encode())
        os.fsync(file)

    def _beat(self, file: int) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    def _is_stale(self) -> bool:
        """Whether the holder's file stays untouched for a while. Hosts' clocks may differ, so its age says nothing."""
        first, deadline = self._last_heartbeat(), time.monotonic() + _STALE_SECONDS
        while first is not None and self._last_heartbeat() == first:
            if time.monotonic() >= deadline:
                return True
            pause(_POLL_SECONDS)
        return False

    def _last_heartbeat(self) -> int | None:
        try:
            with (self.path / HOLDER_FILE).open("rb") as file:  # opening it gets past NFS's cache of attributes
                return os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return 0 if (self.path / HOLDER_FILE).is_symlink() else None

    def _holder(self) -> str:
        """The holder's name, or nothing if there is none."""
        try:
            with os.fdopen(os.open(HOLDER_FILE, os.O_RDONLY, dir_fd=self._folder), errors="replace") as file:
                return file.read(300)
        except OSError:
            return ""

    def _refusal(self) -> InputError:
        holder = self._holder()
        return InputError(f"another process is running in {self.path}" + (f": {holder}" if holder else ""))


def _own_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _close_all() -> None:
    """A fork shares the lock. One that a reward function made must not keep it from the next attempt."""
    for lock in list(_HELD):
        lock._close()


os.register_at_fork(after_in_child=_close_all)
