"""What the page keeps of `metrics.jsonl`, `timings.jsonl` and `incidents.jsonl`."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from drivetrain.training.reporting.curves import Curves
from drivetrain.training.reporting.logs import LogLine, LogSummary, numbers
from drivetrain.training.reporting.text import direction, number

_BUCKETS = 400
_TIME_BUCKETS = 64
_METRICS = 64
_DIRECTION_CURVES = 36  # three scores for each of the twelve colours
_PHASES = 24
_ROWS = 200
_INCIDENTS = 100
_KINDS = 20
_NO_SCORES = {"round", "targets"}


class EvaluationRow(NamedTuple):
    """An evaluation's latest figures for a split, set, group or direction, beside its first."""

    first_step: int
    first: dict[str, float]
    step: int
    latest: dict[str, float]

    @property
    def headline(self) -> str | None:
        """The main metric, of which a recipe has one: chrF or the round trip, the reward or the loss."""
        names = ("chrf", "round_trip", "reward", "loss")
        return next((name for name in names if name in self.latest and name in self.first), None)

    def cells(self, metrics: list[str]) -> Iterator[tuple[str, str]]:
        """Each metric's value and change."""
        for name in metrics:
            value, first = self.latest.get(name), self.first.get(name)
            change = value - first if value is not None and first is not None else 0
            sign = "+" if change > 0 else ""
            yield "" if value is None else number(value), sign + number(change) if change else ""


class EvaluationTable:
    """Evaluations by row (a split, set, group or direction), with at most `plotted` curves of them."""

    def __init__(self, plotted: int) -> None:
        self.curves = Curves[tuple[str, str]](_BUCKETS // 2, plotted)
        """By metric and row."""
        self.rows: dict[str, EvaluationRow] = {}
        self.overflowed = False

    def add(self, step: int, rows: dict[str, LogLine]) -> None:
        """Records one evaluation's rows."""
        for row, line in rows.items():
            if row not in self.rows and len(self.rows) == _ROWS:
                self.overflowed = True
                continue
            values = dict([each for each in numbers(line).items() if each[0] not in _NO_SCORES][:_METRICS])
            earlier = self.rows.get(row) or EvaluationRow(step, values, step, values)
            self.rows[row] = earlier._replace(step=step, latest=values)
            self.curves.add(step, {(metric, row): value for metric, value in values.items()})

    def columns(self) -> list[str]:
        """The metrics that any row has."""
        return list(dict.fromkeys(metric for row in self.rows.values() for metric in row.latest))[:_METRICS]


class MetricsSummary(LogSummary):
    """The summary of `metrics.jsonl`: the steps' curves, the evaluations, and the steps that made no update."""

    def __init__(self) -> None:
        super().__init__()
        self.steps, self.times = Curves[str](_BUCKETS, _METRICS), TimingsSummary()
        self.evaluations, self.directions = EvaluationTable(_METRICS), EvaluationTable(_DIRECTION_CURVES)
        self.step = self.skipped = self.idle = 0
        self.best: int | None = None

    def add(self, step: int, line: LogLine) -> None:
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

    def _evaluation(self, step: int, line: LogLine) -> None:
        values, split = line["eval"], str(line.get("split", "valid"))
        parts = values.get("sets", {}) | values.get("groups", {})
        self.evaluations.add(step, {split: values} | {f"{split}: {name}": each for name, each in parts.items()})
        self.directions.add(step, {direction(name): each for name, each in values.get("directions", {}).items()})
        self.best = step if line.get("best") else self.best


class TimingsSummary(LogSummary):
    """The summary of `timings.jsonl`: seconds by phase, and those spent waiting for other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.phases, self.waiting = Curves[str](_TIME_BUCKETS, _PHASES), 0.0

    def add(self, step: int, line: LogLine) -> None:
        self.phases.add(step, numbers(line["seconds"]))
        self.waiting += numbers(line).get("waiting", 0)

    def totals(self) -> dict[str, float]:
        """The seconds of each phase that took any, the longest first."""
        totals = Counter({name: self.phases.total(name) for name in self.phases})
        return {name: seconds for name, seconds in totals.most_common() if seconds > 0}


class Incident(NamedTuple):
    """One line of `incidents.jsonl`."""

    step: int
    time: str
    kind: str
    message: str


class IncidentsSummary(LogSummary):
    """The summary of `incidents.jsonl`: the latest incidents, and the count of each kind."""

    def __init__(self) -> None:
        super().__init__()
        self.latest, self.kinds = deque[Incident](maxlen=_INCIDENTS), Counter[str]()

    def add(self, step: int, line: LogLine) -> None:
        incident = Incident(step, str(line.get("time", "")), str(line["kind"]), str(line.get("message", "")))
        self.latest.append(incident)
        self.kinds[incident.kind if incident.kind in self.kinds or len(self.kinds) < _KINDS else "other"] += 1
