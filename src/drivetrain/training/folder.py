"""The run folder: the config that it belongs to, and its checkpoints."""

import json
import os
import re
import socket
import time
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

from drivetrain.activity import current, pause
from drivetrain.checkpoints import run_record
from drivetrain.checkpoints.export import ExportSettings
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.model_card import Training
from drivetrain.config.loading import keys, load_config
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log
from drivetrain.errors import InputChanged, InputError, blame
from drivetrain.results import RunResult
from drivetrain.storage import discard, nearest_existing, publish, read_versioned, write_json
from drivetrain.training.folder_lock import FolderLock
from drivetrain.training.mirror.index import MirrorIndex
from drivetrain.training.mirror.uploader import Uploader, mirror_root
from drivetrain.training.monitoring.incidents import DIAGNOSIS, INCIDENTS, read_log
from drivetrain.training.reporting.page import write_report

ADVICE = "Choose another run.dir, or set run.on_change to new, which keeps this folder under another name"

_VISIBLE_SECONDS = 60  # a network file system may take this long to show one node's file to another
_UPDATE = re.compile(rb'"grad_norm": \d')
_INNER = "cold-start"


class RunFolder:
    """A run's folder: its paths, its lock, and the record of its config.

    Nothing is written before `begin`, so bad input leaves no folder that would refuse the corrected config.
    """

    def __init__(self, config: RecipeConfig) -> None:
        config.run.check_export(config.model, config.lora)
        self.config = config
        self.path = Path(config.run.dir or f"runs/{config.recipe}").expanduser()
        self.model, self.best, self.metrics = self.path / "model", self.path / "best", self.path / "metrics.jsonl"
        self.samples, self.cold = self.path / "samples.jsonl", self.path / "cold"
        self.timings, self.outer = self.path / "timings.jsonl", self.path
        self.prefix = ""
        """What the user's keys for this run's optimizer start with."""
        self._lock: FolderLock | None = None
        self.record: dict[str, Any] = {}
        """`config.json` as an earlier start left it."""
        self.has_new_reward = False
        self.mirror: Uploader | None = None
        if config.run.mirror:
            self.mirror = Uploader(mirror_root(config.run.mirror, self.path), self.path, config.run.keep)
        self.read_record()

    def read_record(self) -> None:
        """Reads `config.json`, or refuses a folder that is not a run's."""
        if not (nearest := nearest_existing(self.path)).is_dir():
            raise InputError(f"cannot use {self.path} as run.dir: {nearest} is not a folder")
        if (self.path / "config.json").exists():
            with blame("run.dir holds other files"):
                self.record = read_versioned(self.path / "config.json", run_record.FORMAT_VERSION)
            if self.finished or self.has_saved_work or _has_update(self.metrics):
                self._keep_rate()
                self.config = run_record.with_defaults(
                    self.config, run_record.former_defaults(self.config, self.record)
                )
            else:  # it failed before its first update, so there is nothing to contradict
                self.record = {}
        elif self.path.is_dir() and not all(map(_comes_first, self.path.iterdir())):
            raise InputError(f"run.dir holds other files: {self.path} is neither empty nor a run folder")
        if not self.finished and not os.access(nearest, os.W_OK):
            raise InputError(f"cannot use {self.path} as run.dir: {nearest} is not writable")
        self.started = datetime.fromisoformat(self.record["started"]) if self.record else datetime.now()

    @property
    def export(self) -> Path | None:
        """The finished run's model, or its adapter if it exported only that. It is the last thing that is published."""
        return self.model if self.model.is_dir() else run_record.run_result(self.path, self.record)

    @property
    def finished(self) -> bool:
        return self.export is not None

    @property
    def lacks_merged_model(self) -> bool:
        """Whether it finished with only its adapter, and the config now asks for the merged model too."""
        return self.finished and self.config.run.export_merged and not self.model.is_dir()

    @property
    def best_export(self) -> Path | None:
        """The best model so far, or its adapter if only that was exported."""
        return next((path for path in (self.best, adapter_beside(self.best)) if path.exists()), None)

    @property
    def last_step(self) -> int:
        """The step that the run ends with. A callback may have ended it before its planned length."""
        return self.record.get("ended_at", self.record.get("total_steps", 0))

    @property
    def has_saved_work(self) -> bool:
        """Whether a resumed run would use anything here. Self-play has done some before its first checkpoint."""
        searched = any(file.stat().st_size for file in self.path.glob("trees/round-*.jsonl"))
        return bool(self.saved_steps()) or searched or _has_update(self.path / _INNER / self.metrics.name)

    @property
    def is_from_first_release(self) -> bool:
        return bool(self.record) and "cwd" not in self.record

    @property
    def may_change_reward(self) -> bool:
        return not self.finished and (self.config.run.on_change == "refuse" or is_restart())

    def inner(self, config: RecipeConfig) -> "RunFolder":
        """The folder of the cold start, whose model is this one's `cold/`."""
        run = config.run.model_copy(update={"dir": str(self.path / _INNER), "mirror": None})
        folder = RunFolder(config.model_copy(update={"run": run}))
        folder.model, folder.started, folder.prefix, folder.outer = self.cold, self.started, "cold.", self.path
        folder.mirror = self.mirror
        return folder

    def of_round(self, kind: Literal["trees", "pairs"], number: int) -> Path:
        return self.path / kind / f"round-{number:04}.jsonl"

    def lock(self, patience: float = 0) -> None:
        """Keeps other processes out. `patience` is the seconds to wait for a process that is being ended."""
        if self._lock is None and self.path.exists():
            self._lock = FolderLock(self.path, patience)

    def unlock(self) -> None:
        if self.mirror and self.outer == self.path:
            self.mirror.abandon()
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def begin(self, facts: dict[str, Any]) -> None:
        """Records the config, with what a resumed run must know besides."""
        if self.mirror:
            self.mirror.begin(self.started.isoformat())
        self.path.mkdir(parents=True, exist_ok=True)
        if self._lock is None:
            self.lock()
            if not self.record and (self.finished or self.has_saved_work):
                raise InputError(f"another process has run in {self.path} since this one started")
        models = [folder for model in (self.best, self.cold) for folder in (model, adapter_beside(model))]
        for stale in () if self.record else (*models, self.path / _INNER):  # of a start that saved no work
            discard(stale)
        for leftover in list(self.path.glob("checkpoints/.step-*")):  # first, as they may have filled the disk
            discard(leftover)
        if self.record and self.finished and facts["total_steps"] > self.record["total_steps"]:
            log.info(f"This run goes on beyond its end. The model as it was then is now in {self.rename_result()}")
        if self.lacks_merged_model:  # it stays finished, even if the merge fails
            facts = facts | {run_record.ADAPTER_ONLY: True}
        if kept := run_record.former_defaults(self.config, self.record):
            facts = facts | {run_record.FORMER_DEFAULTS: list(kept)}
        header = {"format_version": run_record.FORMAT_VERSION, "recipe": self.config.recipe}
        self.record = header | self.config.model_dump(mode="json") | facts
        self.amend({"started": self.started.isoformat(), "cwd": str(Path.cwd())})
        if self.mirror and self.saved_steps():  # an earlier attempt may have ended before its upload did
            self.mirror.request()

    def rename_result(self) -> Path:
        """Gives a finished run's export the name of its step, so that the run is unfinished again, and returns that."""
        kept, is_merged = self.model.with_name(f"model-{self.last_step}"), self.model.is_dir()
        for old, new in ((adapter_beside(self.model), adapter_beside(kept)), (self.model, kept)):
            if old.exists():
                discard(new)
                old.rename(new)
        return kept if is_merged else adapter_beside(kept)

    def amend(self, facts: dict[str, Any]) -> None:
        """Adds to the record, and writes it."""
        self.record |= facts
        with publish(self.path / "config.json") as file:
            write_json(file, self.record)

    def export_settings(self, step: int) -> ExportSettings:
        """How the model is exported after that step."""
        return ExportSettings.of(Training(self.config, self.config.recipe, step))

    def finish(self) -> None:
        """After the last export, marks a run that has no merged model as finished, and writes the report."""
        if not self.config.run.export_merged:
            self.amend({run_record.ADAPTER_ONLY: True})
        self.report()

    def result(self, step: int) -> RunResult:
        """Where the run stands after that step, with the lines of its metrics."""
        return RunResult(self.path, step, self.export, read_log(self.metrics))

    def set_aside(self) -> Path:
        """Renames the folder, and gives its new name."""
        if self.mirror and (index := MirrorIndex.read(self.mirror.root)) and index.has_saved_work:
            raise InputError(
                f"{self.mirror.root} is the earlier run's mirror; to start anew, choose another run.mirror"
            )
        path = self.path if self.path.name not in ("", "..") else self.path.resolve()
        names = (path.with_name(f"{path.name}-{number}") for number in count(1))
        return path.rename(next(name for name in names if not os.path.lexists(name)))

    def check_shared(self, written: Path) -> None:
        """Fails unless this process sees what another has written."""
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not written.exists():
            if time.monotonic() > deadline:
                advice = "run.dir must be on a file system that all nodes share"
                raise InputError(f"{socket.gethostname()} does not see {self.path.absolute()}; {advice}")
            pause(0.2)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def saved_steps(self) -> list[int]:
        return list(run_record.saved_checkpoints(self.path))

    def mark_spare(self, step: int) -> None:
        (self.checkpoint(step) / run_record.SPARE).touch()

    def prune(self, every_spare: bool = False) -> None:
        """Deletes checkpoints beyond `run.keep`: those saved by time first, then the oldest, and never the last."""
        earlier = list(run_record.saved_checkpoints(self.path).values())[:-1]
        spare = [path for path in earlier if (path / run_record.SPARE).exists()]
        number = max(len(earlier) + 1 - self.config.run.keep, len(spare) * every_spare)
        for path in list(dict.fromkeys([*spare, *earlier]))[:number]:
            (self.mirror.discard if self.mirror else discard)(path)

    def report(self) -> None:
        """Writes `report.html`. A run does not fail for want of it."""
        try:
            write_report(self.path)
        except Exception as error:
            log.warning(f"the report was not written: {error}")

    def check_config(self) -> None:
        """Refuses a config that contradicts the record. An ended run's length is left to `check_length`."""
        if not self.record:
            return
        if self.record.get("recipe") != self.config.recipe:
            raise InputChanged(f"{self.path} holds a run of {self.record.get('recipe')}. {ADVICE}")
        differing = self._differences(self.record)
        if self.may_change_reward and (rewards := [key for key in differing if key.startswith("reward.")]):
            self.has_new_reward, differing = True, {key: how for key, how in differing.items() if key not in rewards}
        ended = self.finished or self.record.get("total_steps") in self.saved_steps()
        if differing.keys() - set(self.config.length_keys if ended else ()):
            how = "; ".join(differing.values())
            raise InputChanged(f"{self.path} holds a run with another config: {how}. {ADVICE}")

    def check_record(self, record: dict[str, Any], place: object, has_ended: bool) -> None:
        """Refuses a config that contradicts a record from elsewhere, in more than what a run may come to change."""
        if record.get("recipe") != self.config.recipe:
            raise InputError(f"{place} holds a run of {record.get('recipe')}; choose another")
        differing = self._differences(record)
        free = [key for key in self.config.length_keys if has_ended and not self._is_lower(key, record)]
        if fixed := [key for key in differing if key not in free and not key.startswith("reward.")]:
            how = "; ".join(differing[key] for key in fixed)
            raise InputError(f"{place} holds a run with another config: {how}; undo that, or choose another")

    def check_length(self, total: int) -> None:
        """Refuses a run that is shorter than the recorded one, or that lacks the checkpoint to do more from."""
        if not self.record:
            return
        if total == (before := self.record["total_steps"]):
            if self.lacks_merged_model and self.last_step not in self.saved_steps():
                raise InputError(
                    f"the run in {self.path} exported only its adapter, and no longer has its last checkpoint; "
                    f"set run.export_merged to false, or merge {self.export} with `drivetrain convert`"
                )
            return
        if total < before and (differing := self._differences(self.record)):
            raise InputChanged(f"{self.path} holds a longer run: {'; '.join(differing.values())}. {ADVICE}")
        if self.finished and self.last_step not in self.saved_steps():
            raise InputError(
                f"the run in {self.path} no longer has its last checkpoint, so it cannot be made longer; "
                f"to train its model further, give model.source {self.export} and a new run.dir"
            )

    def _is_lower(self, key: str, record: dict[str, Any]) -> bool:
        """Whether both give a number for this key, and the config's is the lower."""
        section, name = key.split(".")
        now, before = getattr(getattr(self.config, section), name), record.get(section, {}).get(name)
        return bool(now and before and now < before)

    def _differences(self, record: dict[str, Any]) -> dict[str, str]:
        """How the config differs from the recorded one, by key. A path is the same if it leads to the same place."""
        kind, kept = type(self.config), run_record.former_defaults(self.config, record)
        now = run_record.with_defaults(self.config, kept).model_dump(mode="json")
        sections = run_record.recorded_sections(record, kind.model_fields)
        with blame(self.path / "config.json"):  # loading it fills in the keys of later releases
            before = load_config(kind, kept, sections).model_dump(mode="json")
        there = run_record.with_absolute_paths(before, run_record.working_directory(self.path, record))
        here = run_record.with_absolute_paths(now, Path.cwd())
        return {
            key: f"{key} was {_show(before, key)} and is now {_show(now, key)}"
            for key, _ in keys(kind)
            if not run_record.is_free_key(self.config, key)
            and _show(before, key) != _show(now, key)
            and _show(there, key) != _show(here, key)
        }

    def _keep_rate(self) -> None:
        """A run that began with the default rate keeps that, though it is now higher for LoRA and for self-play."""
        optim, before = self.config.optim, self.record.get("optim", {}).get("lr")
        if "lr" not in optim.model_fields_set and before == type(optim).model_fields["lr"].default:
            self.config = self.config.model_copy(update={"optim": optim.model_copy(update={"lr": before})})


def is_restart() -> bool:
    """Whether a program started this attempt, and not the user."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return bool(current.restarts) or any(each not in ("", "0") for each in counts)


def _comes_first(path: Path) -> bool:
    """A run can hang or crash before it has recorded its config."""
    return path.name.startswith(".") or path.name in (INCIDENTS, DIAGNOSIS, "report.html")


def _has_update(metrics: Path) -> bool:
    return metrics.exists() and bool(_UPDATE.search(metrics.read_bytes()))


def _show(value: Any, key: str) -> str:
    for name in key.split("."):
        value = value[name]
    if key in ("data.train", "data.valid", "data.test"):
        value = [{k: v for k, v in each.items() if v} if isinstance(each, dict) else each for each in value]
    return "unset" if value is None else json.dumps(value, sort_keys=True, ensure_ascii=False)
