"""What the page keeps of `metrics.jsonl`, `timings.jsonl` and `incidents.jsonl`."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from drivetrain.training.reporting.curves import Curves
from drivetrain.training.reporting.logs import Line, Log, numbers
from drivetrain.training.reporting.text import direction, number

_STRETCHES = 400
_TIME_STRETCHES = 64
_METRICS = 64
_DIRECTION_CURVES = 36  # three scores for each of the twelve colours
_PHASES = 24
_ROWS = 200
_INCIDENTS = 100
_KINDS = 20
_NO_SCORES = {"round", "targets"}


class Scored(NamedTuple):
    """An evaluation's latest figures for a split, set, group or direction, beside its first."""

    first_step: int
    first: dict[str, float]
    step: int
    latest: dict[str, float]

    def cells(self, metrics: list[str]) -> Iterator[tuple[str, str]]:
        """Each metric's value and change."""
        for name in metrics:
            value, first = self.latest.get(name), self.first.get(name)
            change = value - first if value is not None and first is not None else 0
            yield "" if value is None else number(value), f"{'+' * (change > 0)}{number(change)}" * bool(change)


class Scores:
    def __init__(self, plotted: int) -> None:
        self.curves = Curves[tuple[str, str]](_STRETCHES // 2, plotted)
        """By metric and row."""
        self.rows: dict[str, Scored] = {}
        self.overflowed = False

    def add(self, step: int, rows: dict[str, Line]) -> None:
        for row, line in rows.items():
            if row not in self.rows and len(self.rows) == _ROWS:
                self.overflowed = True
                continue
            values = dict([each for each in numbers(line).items() if each[0] not in _NO_SCORES][:_METRICS])
            earlier = self.rows.get(row) or Scored(step, values, step, values)
            self.rows[row] = earlier._replace(step=step, latest=values)
            self.curves.add(step, {(metric, row): value for metric, value in values.items()})

    def columns(self) -> list[str]:
        return list(dict.fromkeys(metric for row in self.rows.values() for metric in row.latest))[:_METRICS]


class Metrics(Log):
    def __init__(self) -> None:
        super().__init__()
        self.steps, self.times = Curves[str](_STRETCHES, _METRICS), Timings()
        self.evaluations, self.directions = Scores(_METRICS), Scores(_DIRECTION_CURVES)
        self.step = self.skipped = self.idle = 0
        self.best: int | None = None

    def add(self, step: int, line: Line) -> None:
        if "eval" in line:
            return self._evaluation(step, line)
        values = numbers(line)
        del values["step"]
        if (seconds := values.get("seconds", 0)) > 1e-9 and "tokens" in values:
            values["tokens_per_second"] = values["tokens"] / seconds
        phases = {name[:-8]: values.pop(name) for name in [name for name in values if name.endswith("_seconds")]}
        if phases or self.times.phases.first:
            self.times.add(step, {"seconds": phases | {"other": max(seconds - sum(phases.values()), 0)}})
        self.steps.add(step, values)
        self.step = step
        if line.get("skipped"):
            self.skipped += 1
        elif "loss" not in values:
            self.idle += 1

    def _evaluation(self, step: int, line: Line) -> None:
        values, split = line["eval"], str(line.get("split", "valid"))
        parts = values.get("sets", {}) | values.get("groups", {})
        self.evaluations.add(step, {split: values} | {f"{split}: {name}": each for name, each in parts.items()})
        self.directions.add(step, {direction(name): each for name, each in values.get("directions", {}).items()})
        self.best = step if line.get("best") else self.best


class Timings(Log):
    def __init__(self) -> None:
        super().__init__()
        self.phases, self.waiting = Curves[str](_TIME_STRETCHES, _PHASES), 0.0

    def add(self, step: int, line: Line) -> None:
        self.phases.add(step, numbers(line["seconds"]))
        self.waiting += numbers(line).get("waiting", 0)


class Incident(NamedTuple):
    step: int
    time: str
    kind: str
    message: str


class Incidents(Log):
    def __init__(self) -> None:
        super().__init__()
        self.latest, self.kinds = deque[Incident](maxlen=_INCIDENTS), Counter[str]()

    def add(self, step: int, line: Line) -> None:
        incident = Incident(step, str(line.get("time", "")), str(line["kind"]), str(line.get("message", "")))
        self.latest.append(incident)
        self.kinds[incident.kind if incident.kind in self.kinds or len(self.kinds) < _KINDS else "other"] += 1
