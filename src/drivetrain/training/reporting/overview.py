"""What the run is, how far it has come, and where its time went."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from drivetrain.console import plural
from drivetrain.errors import InputError, first_line
from drivetrain.training.reporting.history import Incidents, Metrics, Timings
from drivetrain.training.reporting.text import duration, number, title

FORMAT_VERSION = 1
COLD_START = "cold-start"
_SETTINGS = 300
_LOST = {"saving": ("saving",), "restarts": ("restarts", "replays")}


class Tile(NamedTuple):
    name: str
    value: str
    detail: str = ""
    alarming: bool = False


def read_settings(folder: Path) -> dict[str, Any]:
    """`config.json` under dotted keys. A run that failed as it was set up has incidents and no config yet."""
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
        raise InputError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade Drivetrain"
        )
    return settings


def listed(settings: dict[str, Any]) -> dict[str, str]:
    shown = {key: value for key, value in settings.items() if value not in (None, [])}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in list(shown.items())[:_SETTINGS]}


def facts(settings: dict[str, Any]) -> Iterator[str]:
    yield from (str(settings[key]) for key in ("recipe", "model.source", "automatic.hardware") if settings.get(key))
    if isinstance(workers := settings.get("automatic.layout.workers"), int):
        yield plural(workers, "worker")
    if started := settings.get("started"):
        yield f"started {str(started)[:19].replace('T', ' ')}"


def finished(folder: Path) -> bool:
    return (folder / "model").is_dir() or (folder.name == COLD_START and (folder.parent / "cold").is_dir())


def tiles(settings: dict[str, Any], metrics: Metrics, timings: Timings, incidents: Incidents) -> Iterator[Tile]:
    steps, total = metrics.steps, settings.get("total_steps")
    unused = {"skipped": metrics.skipped, "without an update": metrics.idle}
    planned = [f"of {total:,}"] if isinstance(total, int) else []
    yield Tile("Step", f"{metrics.step:,}", ", ".join(planned + [f"{n:,} {why}" for why, n in unused.items() if n]))
    if (name := "reward" if "reward" in steps else "loss") in steps:
        yield Tile(title(name), number(steps.last[name]), f"from {number(steps.first[name])}")
    if valid := metrics.evaluations.rows.get("valid"):
        for name in [name for name in ("chrf", "reward", "loss") if name in valid.latest and name in valid.first][:1]:
            since = f"from {number(valid.first[name])} " * (valid.step != valid.first_step)
            yield Tile(f"{title(name)}, valid", number(valid.latest[name]), f"{since}at step {valid.first_step:,}")
    if (seconds := steps.total("seconds")) > 1e-9:
        tokens, wall = steps.total("tokens"), sum(phase_seconds(timings).values())
        yield Tile("Tokens per second", number(tokens / seconds), f"{number(tokens)} in all")
        yield Tile("Time", duration(wall or seconds), "with start-up and restarts" if wall else "in steps")
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in incidents.kinds.most_common(3))
    yield Tile("Incidents", f"{incidents.kinds.total():,}", kinds + ", …" * (len(incidents.kinds) > 3), bool(kinds))


def phase_seconds(timings: Timings) -> dict[str, float]:
    """The longest first."""
    totals = {name: timings.phases.total(name) for name in timings.phases}
    return {name: totals[name] for name in sorted(totals, key=lambda name: -totals[name]) if totals[name] > 0}


def lost_time(timings: Timings) -> Iterator[Tile]:
    if wall := sum((seconds := phase_seconds(timings)).values()):
        lost = {cause: sum(seconds.get(phase, 0) for phase in phases) for cause, phases in _LOST.items()}
        details = {"waiting": ", within the phases", "saving": "", "restarts": ", with replayed steps"}
        for cause, each in ({"waiting": timings.waiting} | lost).items():
            yield Tile(f"Lost to {cause}", f"{each / wall:.1%}", duration(each) + details[cause] * bool(each))


def omissions(metrics: Metrics, timings: Timings) -> Iterator[str]:
    if metrics.steps.overflowed:
        yield f"Only the first {plural(len(metrics.steps.first), 'metric')} of metrics.jsonl are plotted."
    if timings.phases.overflowed:
        yield f"Only the first {plural(len(timings.phases.first), 'phase')} are counted."


def _flat(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
