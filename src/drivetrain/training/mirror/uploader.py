"""Keeps the mirror level with the run folder, in a thread of rank 0."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drivetrain.activity import current, phase
from drivetrain.checkpoints.run_record import SPARE
from drivetrain.checkpoints.sharded import find_damage
from drivetrain.errors import DrivetrainError, InputError, RunError, blame
from drivetrain.parallel.group import Group
from drivetrain.remote.path import RemotePath
from drivetrain.remote.retries import MIRRORING
from drivetrain.remote.urls import WEB, is_url
from drivetrain.storage import checksum, discard
from drivetrain.training.mirror.index import (
    ALTERNATE,
    CHECKPOINT,
    COLD_START,
    EXPORT,
    FILE,
    RECORD,
    RESULTS,
    MirrorIndex,
    StoredFile,
    StoredFolder,
    checkpoints_of,
)
from drivetrain.training.mirror.transfers import in_parallel, local_files, local_folders
from drivetrain.training.monitoring.incidents import Incidents

# These go up last, so that other programs do not take a part of a folder for the whole either.
_LAST = ("manifest.json", "config.json", "adapter_config.json")
_MOST_CHANGES = 5


class _Abandoned(Exception):
    """The attempt that this thread worked for has failed."""


def mirror_root(name: str, folder: Path) -> RemotePath:
    """The place that `run.mirror` names. A plain path is a `file://` URL."""
    if not is_url(name) and ":" in name.partition("/")[0]:
        raise InputError("run.mirror is neither a path nor a URL such as s3://bucket/name, which has two slashes")
    root = RemotePath.of(name if is_url(name) else f"file://{name}")
    if root.url.scheme in WEB:
        raise InputError(f"run.mirror needs storage that can be listed and written, such as s3://, and not {root}")
    if root.url.scheme not in ("file", "local"):
        return root
    given = root.url.host + root.url.path if is_url(name) else name
    path, folder = Path(given or "/").expanduser().resolve(), folder.resolve()
    if path.is_relative_to(folder) or folder.is_relative_to(path):
        raise InputError(f"run.mirror and run.dir must not be inside one another, as {path} and {folder} are")
    return RemotePath.of("file:///") / path.as_posix().lstrip("/")


class Uploader:
    """Uploads a run's records, checkpoints and exports while training goes on.

    A folder is listed in the index once it is whole, and unlisted before it is deleted. If checkpoints come faster than
    they go up, it takes the newest each time. Training never waits for it, and only `flush` raises its failure.
    """

    def __init__(self, root: RemotePath, folder: Path, keep: int) -> None:
        self.root, self.folder, self.keep = root, folder, keep
        self._index: MirrorIndex | None = None  # from `begin` on
        self._has_claimed = False
        self._sent: dict[str, tuple[int, int]] = {}  # the records' sizes and times
        self._checked: dict[str, tuple[object, bool]] = {}  # by checkpoint, its files and whether they were intact
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_wanted = self._is_awaited = self._is_abandoned = False
        self._failure: Exception | None = None
        self._reading: Path | None = None
        self._is_pruned = False  # the folder that is being read

    def begin(self, run: str) -> None:
        """Makes the mirror this run's, and fails now if it cannot be written."""
        if self._index:
            return
        self._index = MirrorIndex(run=run, writer=secrets.token_hex(8))
        with phase(MIRRORING), blame("run.mirror"):
            self._claim(MirrorIndex.read(self.root))

    def request(self) -> None:
        """Has whatever is new uploaded, and returns at once."""
        with self._lock:
            self._is_wanted = True
            if self._index and not self._thread:
                self._thread = threading.Thread(target=self._work, name=MIRRORING, daemon=True)
                self._thread.start()

    @phase(MIRRORING)
    def flush(self) -> None:
        """Waits until the mirror has everything."""
        self._is_awaited = True
        self.request()
        if thread := self._thread:
            thread.join()
        if isinstance(self._failure, DrivetrainError | OSError):
            advice = "the same command uploads what is missing"
            raise RunError(f"the run is in {self.folder}, but its mirror is behind: {self._failure}; {advice}")
        if self._failure:
            raise self._failure

    def abandon(self) -> None:
        """Stops after the files that are under way. The mirror stays as its index says."""
        self._is_abandoned = True

    def discard(self, checkpoint: Path) -> None:
        """Deletes a local checkpoint, but one that is going up only afterwards, or none might ever arrive."""
        with self._lock:
            if checkpoint == self._reading:
                self._is_pruned = True
            else:
                discard(checkpoint)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._is_wanted or self._is_abandoned:
                    self._thread = None
                    return
                self._is_wanted = False
            try:
                self._level()
                self._failure = None
            except _Abandoned:
                pass
            except Exception as error:
                self._failure = error
                if not self._is_awaited:
                    message = f"the mirror is behind, and is tried again with the next checkpoint: {error}"
                    Incidents(self.folder).warn("mirror", current.step, message)

    def _level(self) -> None:
        """Uploads until nothing is missing. Training may replace or delete a file meanwhile."""
        vanished = 0
        while True:
            try:
                if not self._upload_next():
                    return
                vanished = 0
            except FileNotFoundError:
                if (vanished := vanished + 1) == _MOST_CHANGES:
                    raise

    def _upload_next(self) -> bool:
        """Uploads the records and the folder that is most needed, and returns whether there was one.

        The order keeps the mirror fit to resume from at every moment. A checkpoint needs the exports and the records
        from before it, and a result is the sign that the run has finished.
        """
        index, local = self._own_index(), local_folders(self.folder)
        stale = [name for name in local if self._is_stale(index, name) and self._is_intact(name)]
        for name in stale:
            if EXPORT.fullmatch(name) and name not in RESULTS:
                self._upload_folder(index, name)
        self._unlist(index, _undone(index, local))
        self._upload_records(index)
        ours, cold = (list(checkpoints_of(local, run).values()) for run in ("", COLD_START))
        needed = [name for name in (*ours[-1:], *cold[-1:], *RESULTS, *ours[::-1], *cold[::-1]) if name in stale]
        if needed:
            self._upload_folder(index, needed[0])
        self._unlist(index, _pruned(index, local_folders(self.folder), self.keep))
        self._delete_unlisted(index)
        return bool(stale)

    def _is_stale(self, index: MirrorIndex, name: str) -> bool:
        stored = index.folders.get(name)
        if not stored or (stored.is_alternate and self._is_awaited):  # in the end, each is under its own name
            return True
        uploaded = {file: (each.size, each.mtime_ns) for file, each in stored.files.items()}
        return local_files(self.folder / name, FILE) != uploaded

    def _is_intact(self, name: str) -> bool:
        """False for a damaged checkpoint, which must not take the place of the mirror's good copy."""
        if not CHECKPOINT.fullmatch(name):
            return True
        files = local_files(self.folder / name, FILE)
        if name not in self._checked or self._checked[name][0] != files:
            self._checked[name] = files, not find_damage(self.folder / name, Group())
        return self._checked[name][1]

    def _upload_folder(self, index: MirrorIndex, name: str) -> None:
        earlier, source = index.folders.get(name), self.folder / name
        stored = StoredFolder(files={}, is_alternate=bool(earlier and not earlier.is_alternate))
        target = self.root / stored.place(name)

        def upload(file: str) -> None:
            self._check_wanted()
            digest = None if CHECKPOINT.fullmatch(name) and file not in _LAST else checksum(source / file)
            (target / file).upload(source / file)
            stored.files[file] = StoredFile(size=files[file][0], mtime_ns=files[file][1], sha256=digest)

        with self._kept(source):
            files = local_files(source, FILE)
            target.remove_tree()
            in_parallel(upload, (file for file in files if file not in _LAST))
            in_parallel(upload, (file for file in files if file in _LAST))
            is_unchanged = source.is_dir() and local_files(source, FILE) == files
        if is_unchanged:
            self._commit(index, folders=index.folders | {name: stored})

    def _upload_records(self, index: MirrorIndex) -> None:
        records = local_files(self.folder, RECORD)

        def upload(name: str) -> None:
            self._check_wanted()
            with tempfile.TemporaryDirectory() as folder:  # a log grows while it goes up
                (self.root / name).upload(Path(shutil.copyfile(self.folder / name, Path(folder, "record"))))
            self._sent[name] = records[name]

        in_parallel(upload, [name for name in records if self._sent.get(name) != records[name]])
        if index.records != list(records):
            gone = set(index.records) - set(records)
            self._commit(index, records=list(records))
            for name in gone:
                (self.root / name).unlink()

    def _unlist(self, index: MirrorIndex, names: list[str]) -> None:
        if names:
            self._commit(index, folders={name: each for name, each in index.folders.items() if name not in names})

    def _delete_unlisted(self, index: MirrorIndex) -> None:
        """Deletes the checkpoints and exports that were pruned, replaced or left half uploaded."""
        listed = {stored.place(name) for name, stored in index.folders.items()}
        for parent in ("", "checkpoints/", f"{COLD_START}checkpoints/"):
            with suppress(FileNotFoundError):
                for entry in list((self.root / parent).iterdir()):
                    name = (place := parent + entry.name).removesuffix(ALTERNATE)
                    if place not in listed and (EXPORT.fullmatch(name) or CHECKPOINT.fullmatch(name)):
                        self._own_index()
                        entry.remove_tree()

    def _commit(self, index: MirrorIndex, **changes: object) -> None:
        """Writes the index with these changes, and only then takes them for made."""
        self._own_index()
        index.model_copy(update=changes).write(self.root)
        for name, value in changes.items():
            setattr(index, name, value)

    def _own_index(self) -> MirrorIndex:
        """The index, once it is known that no other job has taken the mirror over."""
        self._check_wanted()
        assert self._index
        found = MirrorIndex.read(self.root)
        if not (self._has_claimed and found):
            self._claim(found)
        elif found.writer != self._index.writer:
            raise RunError(f"another job has taken over {self.root}")
        else:  # a write may have arrived though its answer did not
            self._index.records, self._index.folders = found.records, found.folders
        return self._index

    def _claim(self, found: MirrorIndex | None) -> None:
        assert self._index
        if found and found.has_saved_work and found.run != self._index.run:
            raise InputError(f"{self.root} is the mirror of another run; choose another run.mirror")
        self._index.records = found.records if found else []
        self._index.folders = found.folders if found and found.run == self._index.run else {}
        self._index.write(self.root)
        self._has_claimed, self._sent = True, {}

    def _check_wanted(self) -> None:
        if self._is_abandoned:
            raise _Abandoned

    @contextmanager
    def _kept(self, folder: Path) -> Iterator[None]:
        with self._lock:
            self._reading, self._is_pruned = folder, False
        try:
            yield
        finally:
            with self._lock:
                self._reading = None
                if self._is_pruned:
                    discard(folder)


def _undone(index: MirrorIndex, local: list[str]) -> list[str]:
    """What the run has gone back on: the result of one that was made longer, and checkpoints after a damaged one."""
    names = [name for name in RESULTS if name in index.folders and name not in local]
    for run in ("", COLD_START):
        if saved := checkpoints_of(local, run):
            names += [name for step, name in checkpoints_of(list(index.folders), run).items() if step > max(saved)]
    return names


def _pruned(index: MirrorIndex, local: list[str], keep: int) -> list[str]:
    """The checkpoints beyond `run.keep`, as in the run folder. Neither the last nor one that is still there goes."""
    names = []
    for run in ("", COLD_START):
        mirrored = list(checkpoints_of(list(index.folders), run).values())
        if run and "cold" in index.folders:  # the cold start has its result
            names += [name for name in mirrored if name not in local]
            continue
        gone = [name for name in mirrored[:-1] if name not in local]
        spare = [name for name in gone if SPARE in index.folders[name].files]
        names += list(dict.fromkeys([*spare, *gone]))[: max(len(mirrored) - keep, len(spare))]
    return names
