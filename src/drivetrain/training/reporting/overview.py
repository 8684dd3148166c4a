"""What the run is, how far it has come, and where its time went."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from drivetrain.console import plural
from drivetrain.errors import InputError, first_line
from drivetrain.training.reporting.history import IncidentsSummary, MetricsSummary, TimingsSummary
from drivetrain.training.reporting.logs import following
from drivetrain.training.reporting.text import duration, number, title

FORMAT_VERSION = 1
COLD_START = "cold-start"
_SETTINGS = 300


class Tile(NamedTuple):
    """One headline figure, with a line of detail below it."""

    name: str
    value: str
    detail: str = ""
    alarming: bool = False


@dataclass(frozen=True)
class RunOverview:
    """One run's settings and summarised logs, and the figures that a page shows of them."""

    folder: Path
    settings: dict[str, Any]
    metrics: MetricsSummary
    timings: TimingsSummary
    incidents: IncidentsSummary
    notes: list[str]
    """What could not be read, or is left out."""

    @property
    def status(self) -> str:
        """`finished`, `not finished` or `not started`."""
        is_cold_start = self.folder.name == COLD_START
        if (self.folder / "model").is_dir() or (is_cold_start and (self.folder.parent / "cold").is_dir()):
            return "finished"
        if self.settings.get("ended_with_adapter") and (self.folder / "adapter").is_dir():
            return "finished"
        return "not finished" if self.settings else "not started"

    @property
    def times(self) -> TimingsSummary:
        """The time per phase. A run without `timings.jsonl` may have some in its metrics."""
        return self.timings if self.timings.phases.first else self.metrics.times

    def listed_settings(self) -> dict[str, str]:
        """The settings that have a value, each written as JSON."""
        shown = {key: value for key, value in self.settings.items() if value not in (None, [])}
        return {key: json.dumps(value, ensure_ascii=False) for key, value in list(shown.items())[:_SETTINGS]}

    def facts(self) -> Iterator[str]:
        """The items of the line under the title: recipe, model, hardware, workers and start."""
        settings, workers = self.settings, self.settings.get("automatic.layout.workers")
        yield from (str(settings[k]) for k in ("recipe", "model.source", "automatic.hardware") if settings.get(k))
        if isinstance(workers, int):
            yield plural(workers, "worker")
        if started := settings.get("started"):
            yield f"started {str(started)[:19].replace('T', ' ')}"

    def tiles(self) -> Iterator[Tile]:
        """The headline figures: progress, loss or reward, validation, speed, time and incidents."""
        metrics, steps, total = self.metrics, self.metrics.steps, self.settings.get("total_steps")
        details = [f"of {total:,}"] if isinstance(total, int) else []
        unused = {"skipped": metrics.skipped, "without an update": metrics.idle}
        details += [f"{count:,} {why}" for why, count in unused.items() if count]
        yield Tile("Step", f"{metrics.step:,}", ", ".join(details))
        name = "reward" if "reward" in steps else "loss"
        if name in steps:
            yield Tile(title(name), number(steps.last[name]), f"from {number(steps.first[name])}")
        valid = metrics.evaluations.rows.get("valid")
        if valid and (key := valid.headline):
            since = f"from {number(valid.first[key])} " if valid.step != valid.first_step else ""
            yield Tile(f"{title(key)}, valid", number(valid.latest[key]), f"{since}at step {valid.first_step:,}")
        if (seconds := steps.total("seconds")) > 1e-9:
            tokens, wall = steps.total("tokens"), sum(self.timings.totals().values())
            yield Tile("Tokens per second", number(tokens / seconds), f"{number(tokens)} in all")
            yield Tile("Time", duration(wall or seconds), "with start-up and restarts" if wall else "in steps")
        kinds = [f"{count:,} {kind}" for kind, count in self.incidents.kinds.most_common()]
        commonest = ", ".join([*kinds[:3], "…"] if kinds[3:] else kinds)
        yield Tile("Incidents", f"{self.incidents.kinds.total():,}", commonest, alarming=bool(kinds))

    def lost_time(self) -> Iterator[Tile]:
        """The shares of the wall time that went to waiting for other ranks, to saving and to restarts."""
        seconds = self.timings.totals()
        if wall := sum(seconds.values()):
            for cause, lost, detail in (
                ("waiting", self.timings.waiting, ", within the phases"),
                ("saving", seconds.get("saving", 0), ""),
                ("restarts", seconds.get("restarts", 0) + seconds.get("replays", 0), ", with replayed steps"),
            ):
                yield Tile(f"Lost to {cause}", f"{lost / wall:.1%}", duration(lost) + (detail if lost else ""))


@contextmanager
def read_run(folder: Path) -> Iterator[RunOverview]:
    """Reads a run folder. The overview is valid only inside the block, as the next report updates its summaries."""
    settings, folder, notes = read_settings(folder), folder.resolve(), list[str]()
    with (
        following(folder / "metrics.jsonl", MetricsSummary, notes) as metrics,
        following(folder / "timings.jsonl", TimingsSummary, notes) as timings,
        following(folder / "incidents.jsonl", IncidentsSummary, notes) as incidents,
    ):
        run = RunOverview(folder, settings, metrics, timings, incidents, notes)
        if metrics.steps.overflowed:
            notes.append(f"Only the first {plural(len(metrics.steps.first), 'metric')} of metrics.jsonl are plotted.")
        if run.times.phases.overflowed:
            notes.append(f"Only the first {plural(len(run.times.phases.first), 'phase')} are counted.")
        yield run


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads `config.json`, under dotted keys. A run that failed in its set-up has incidents and no config yet."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        version = config.get("format_version") if isinstance(config, dict) else None
        settings = dict(_flat(config, "")) if version else {}
    except (FileNotFoundError, NotADirectoryError):
        if (folder / "incidents.jsonl").exists():
            return {}
        why = "it has no config.json" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is no run folder: {why}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    if version is None:
        raise InputError(f"{folder} is no run folder: its config.json was not written by Drivetrain")
    if version != FORMAT_VERSION:
        versions = f"format version {version}, and this release reads {FORMAT_VERSION}"
        raise InputError(f"{path} has {versions}; upgrade Drivetrain")
    return settings


def _flat(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
