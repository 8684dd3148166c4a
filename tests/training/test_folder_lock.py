"""The run folder's lock, on file systems that lock in different ways."""

import errno
import fcntl
import os
import socket
import stat
import threading

import pytest

from drivetrain import InputError
from drivetrain.launch.supervision import status
from drivetrain.training import folder_lock
from drivetrain.training.folder_lock import HOLDER_FILE, FolderLock

FLOCK = fcntl.flock


def nfs(file, operation):
    """Other hosts see only the lock on a regular file, which has to be open for writing."""
    if stat.S_ISREG(os.fstat(file).st_mode):
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_RDWR
        FLOCK(file, operation)


def node_local(file, operation):
    pass


def no_locks(file, operation):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture(params=[nfs, node_local, no_locks])
def on_host(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", request.param)
    monkeypatch.setattr(folder_lock, "_HEARTBEAT_SECONDS", 0.02)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


def test_a_job_on_another_host_is_refused_by_name(tmp_path, on_host):
    on_host("first")
    lock = FolderLock(tmp_path)
    on_host("second")
    with pytest.raises(InputError, match=f"another process is running in .*: process {os.getpid()} on first"):
        FolderLock(tmp_path)
    on_host("first")
    assert (tmp_path / HOLDER_FILE).exists()
    lock.release()
    assert not (tmp_path / HOLDER_FILE).exists()


def test_a_dead_host_s_lock_is_taken_over(tmp_path, on_host, monkeypatch):
    monkeypatch.setattr(folder_lock, "_STALE_SECONDS", 0.1)
    (tmp_path / HOLDER_FILE).write_text("process 1 on lost")
    on_host("new")
    lock = FolderLock(tmp_path)
    assert (tmp_path / HOLDER_FILE).read_text().endswith(" on new")
    lock.release()


def test_a_restart_on_the_same_host_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(FolderLock, "_is_stale", lambda self: pytest.fail("it waited"))
    (tmp_path / HOLDER_FILE).write_text(f"process 1 on {socket.gethostname()}")
    FolderLock(tmp_path).release()


def test_a_patient_job_gets_the_lock_once_it_is_released(tmp_path, on_host):
    threading.Timer(0.2, FolderLock(tmp_path).release).start()
    FolderLock(tmp_path, patience=60).release()


def test_the_watchdog_sees_a_patient_job_move(tmp_path, monkeypatch):
    """Taken for a hang, a job that was submitted twice would write its incidents into the first one's folder."""
    lock, positions = FolderLock(tmp_path), []

    def sleep(seconds):
        calls, frames = status._look(threading.get_ident(), None)[0]
        positions.append((calls, [instruction for _, instruction in frames]))
        if len(positions) == 3:
            lock.release()

    monkeypatch.setattr("time.sleep", sleep)
    FolderLock(tmp_path, patience=60).release()
    assert positions[0] != positions[1] != positions[2]


def test_a_folder_that_was_renamed_is_released(tmp_path):
    (tmp_path / "run").mkdir()
    lock = FolderLock(tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "run-1")
    lock.release()
    assert not (tmp_path / "run-1" / HOLDER_FILE).exists()
