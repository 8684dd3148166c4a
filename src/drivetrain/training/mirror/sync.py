"""Where all ranks wait for the mirror: before a run starts, at a damaged checkpoint, and before its job ends."""

import os
from pathlib import Path

from drivetrain.activity import phase
from drivetrain.checkpoints import run_record
from drivetrain.checkpoints.sharded import find_damage
from drivetrain.config.text import reading
from drivetrain.console import log
from drivetrain.errors import InputChanged, InputError, RunError, blame
from drivetrain.parallel.group import Group
from drivetrain.remote.path import RemotePath
from drivetrain.remote.retries import MIRRORING
from drivetrain.storage import checksum, discard, publish, read_versioned, writing
from drivetrain.training.folder import RunFolder
from drivetrain.training.mirror.index import CHECKPOINT, COLD_START, EXPORT, RESULTS, MirrorIndex, checkpoints_of
from drivetrain.training.mirror.transfers import in_parallel, local_folders
from drivetrain.training.monitoring.incidents import Incidents

_CONFIG = "config.json"


class _Damaged(Exception):
    """A folder of the mirror is not as it was uploaded."""


def restore_from_mirror(folder: RunFolder, world: Group) -> None:
    """If the mirror is ahead of the run folder, rank 0 downloads it, and every rank reads the folder again."""
    if not folder.mirror:
        return
    with phase(MIRRORING), blame("run.mirror"):
        world.barrier()  # no rank is still reading the folder as it was
        restored = world.broadcast_object(_restore(folder, folder.mirror.root) if world.rank == 0 else [])
    for name in restored:
        folder.check_shared(folder.path / name)
    if restored:
        folder.read_record()


def restore_checkpoint(folder: RunFolder, world: Group, step: int) -> bool:
    """Replaces a damaged checkpoint by the mirror's copy, and returns whether that had an intact one."""
    if not folder.mirror:
        return False
    name, is_restored = folder.checkpoint(step).relative_to(folder.outer).as_posix(), False
    with phase(MIRRORING), blame("run.mirror"):
        index = MirrorIndex.read(folder.mirror.root) if world.rank == 0 else None
        if index and index.run == folder.started.isoformat() and name in index.folders:
            is_restored = _download_folder(folder.mirror.root, folder.outer, index, name)
        return world.broadcast_object(is_restored)


def flush_mirror(folder: RunFolder, world: Group) -> None:
    """Waits until the mirror has all that the run folder has. If it cannot, every rank raises that."""
    if not folder.mirror:
        return
    failure = None
    if world.rank == 0 and folder.record:
        try:
            folder.mirror.begin(folder.started.isoformat())
            folder.mirror.flush()
            log.info(f"The run is mirrored to {folder.mirror.root}")
        except (InputError, RunError) as error:
            failure = error
    if failure := world.broadcast_object(failure):
        raise failure


def _restore(folder: RunFolder, root: RemotePath) -> list[str]:
    """Downloads the records, the exports and the last intact checkpoint, and returns their names."""
    index = MirrorIndex.read(root)
    if not (index and index.has_saved_work):
        return []
    with reading(root / _CONFIG):
        record = read_versioned(root / _CONFIG, run_record.FORMAT_VERSION)
    has_result = "model" in index.folders or ("adapter" in index.folders and record.get(run_record.ADAPTER_ONLY))
    finished_at = record.get("ended_at", record.get("total_steps", 0)) if has_result else 0
    if not _is_ahead(index, finished_at, folder, root):
        return []
    has_ended = bool(has_result) or record.get("total_steps") in checkpoints_of(list(index.folders), "")
    folder.check_record(record, root, has_ended)

    log.info(f"Restoring {folder.path} from {root}")
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.lock()
        if folder.finished and finished_at != folder.last_step:  # it has since been made longer elsewhere
            folder.rename_result()
        elif not (folder.finished or folder.has_saved_work):
            for name in local_folders(folder.path):
                discard(folder.path / name)
    # The config makes it a run folder. A checkpoint makes it level, so it comes after all that it needs.
    _download_record(root, folder.path, _CONFIG)
    in_parallel(lambda name: _download_record(root, folder.path, name), set(index.records) - {_CONFIG})
    exports = [name for name in index.folders if EXPORT.fullmatch(name) and name not in RESULTS]
    restored = [name for name in exports if _download_folder(root, folder.path, index, name)]
    for inner in (COLD_START, ""):
        restored += _download_checkpoint(root, folder.path, index, inner)
    for name in (name for name in RESULTS if name in index.folders):
        if not _download_folder(root, folder.path, index, name):
            break  # it is exported again
        restored.append(name)
    if not any(CHECKPOINT.fullmatch(name) or name in RESULTS for name in local_folders(folder.path)):
        raise InputError(f"{root} has no intact checkpoint; restore one from a copy, or choose another run.mirror")
    return [_CONFIG, *restored]


def _is_ahead(index: MirrorIndex, finished_at: int, folder: RunFolder, root: RemotePath) -> bool:
    """Whether the mirror has got further than the run folder. It must be of the same run, if that has any work."""
    if not (folder.has_saved_work or folder.finished):
        try:
            folder.check_config()
        except InputChanged as change:  # this rank alone finds it, so the ranks cannot act on it together
            raise InputError(f"{str(change).partition('. ')[0]}; choose another run.dir") from None
        return True
    if index.run != folder.started.isoformat():
        raise InputError(f"{root} is the mirror of another run than that in {folder.path}; choose another")

    def progress(names: list[str], last: int) -> tuple[int, ...]:
        if step := max([last, *checkpoints_of(names, "")]):
            return step, len(set(RESULTS) & set(names))
        return 0, "cold" in names, max([0, *checkpoints_of(names, COLD_START)])

    ours = progress(local_folders(folder.path), folder.last_step if folder.finished else 0)
    return progress(list(index.folders), finished_at) > ours


def _download_record(root: RemotePath, run: Path, name: str) -> None:
    with publish(run / name) as file, reading(root / name):
        (root / name).download(file)


def _download_checkpoint(root: RemotePath, run: Path, index: MirrorIndex, inner: str) -> list[str]:
    """Downloads the last intact checkpoint, unless the run folder has one as late, and returns its name."""
    local = max(checkpoints_of(local_folders(run), inner), default=-1)
    for step, name in reversed(checkpoints_of(list(index.folders), inner).items()):
        if step > local and _download_folder(root, run, index, name):
            return [name]
    return []


def _download_folder(root: RemotePath, run: Path, index: MirrorIndex, name: str) -> bool:
    """Downloads a checkpoint or an export whole, or else warns that it is damaged and returns false."""
    stored = index.folders[name]
    source = root / stored.place(name)

    def download(file: str) -> None:
        expected, path = stored.files[file], partial / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (source / file).is_file() or (source / file).stat().st_size != expected.size:
            raise _Damaged(f"{file} is missing, or has another size than it had")
        (source / file).download(path)
        if expected.sha256 and checksum(path) != expected.sha256:
            raise _Damaged(f"the checksum of {file} is not the recorded one")
        os.utime(path, ns=(expected.mtime_ns, expected.mtime_ns))  # or it would go up again

    try:
        with publish(run / name) as partial:
            partial.mkdir()
            in_parallel(download, stored.files)
            if CHECKPOINT.fullmatch(name) and (problem := find_damage(partial, Group())):
                raise _Damaged(problem.replace(f"{partial}/", ""))
    except _Damaged as damage:
        Incidents(run).warn("damaged", 0, f"{source} is damaged, and is not restored: {damage}")
        return False
    return True
