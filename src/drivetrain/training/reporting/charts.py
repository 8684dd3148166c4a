"""The plots, as Plotly's traces. `page.js` adds the layout that they share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from drivetrain.training.reporting.curves import Curves, Stretch
from drivetrain.training.reporting.history import Incident, Metrics, Scores
from drivetrain.training.reporting.text import label, title

Trace = dict[str, Any]

_COLOURS = (
    "#3b7dd8", "#e8833a", "#2fa37c", "#9a6dd7", "#d4a72c", "#3bb1c9",
    "#d9659f", "#8a9a3b", "#a1765a", "#6c7ae0", "#7d8896", "#c2574f",
)  # fmt: skip
_ALARM = "#d6403a"
_MAIN = ("grad_norm", "lr", "tokens_per_second")
_MARKED = 40  # a curve with no more points than this shows each one
_LOG_SCALED = ("loss", "grad_norm", "perplexity", "seconds")
_LOG_RANGE = 50  # if their highest value is this many times their lowest


class Chart(NamedTuple):
    title: str
    traces: list[Trace]
    log: bool = False
    legend: bool = False


def leading(metrics: Metrics, incidents: Iterable[Incident]) -> list[Chart]:
    """The loss with the incidents, and any reward. Both have their evaluations beside them."""
    charts = []
    for name in ("loss", "reward") if "reward" in metrics.steps else ("loss",):
        held = {split: metrics.evaluations.curves.curve((name, split)) for split in ("valid", "test")}
        charts.append(_chart(name, {"train": metrics.steps.curve(name)} | held)._replace(legend=True))
    if marked := list(incidents):
        charts[0].traces.append(_marks(marked))
    return charts


def main(steps: Curves[str]) -> list[Chart]:
    return [_chart(name, {"train": steps.curve(name)}) for name in _MAIN if name in steps]


def others(steps: Curves[str]) -> tuple[list[Chart], dict[str, float]]:
    """The remaining metrics, and apart from them those that never changed."""
    names = {name: steps.varies(name) for name in steps if name not in ("loss", "reward", "round", *_MAIN)}
    charts = [_chart(name, {"train": steps.curve(name)}) for name, varies in names.items() if varies]
    return charts, {name: steps.last[name] for name, varies in names.items() if not varies}


def scores(scores: Scores) -> list[Chart]:
    """The table is their legend, and alone has the metrics that never changed."""
    changed = dict.fromkeys(metric for metric, row in scores.curves if scores.curves.varies((metric, row)))
    return [_chart(metric, {row: scores.curves.curve((metric, row)) for row in scores.rows}) for metric in changed]


def shares(phases: Curves[str], names: list[str]) -> Chart:
    """Shares rather than seconds, in which one start-up or save would dwarf every step."""
    walls = {index: sum(s.total for s in each.values()) for index, each in sorted(phases.stretches.items())}
    walls = {index: wall for index, wall in walls.items() if wall > 1e-9}
    middles = [index * phases.width + (phases.width + 1) / 2 for index in walls]
    traces = []
    for place, name in enumerate(names):
        found = [(phases.stretches[index].get(name), wall) for index, wall in walls.items()]
        parts = _rounded(100 * stretch.total / wall if stretch else 0 for stretch, wall in found)
        style = {"type": "bar", "width": phases.width, "marker": {"color": colour(place)}}
        traces.append({"name": label(name), "x": middles, "y": parts, "yhoverformat": ".1f"} | style)
    return Chart("Share of the time, %", traces)


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _chart(metric: str, curves: dict[str, list[Stretch]]) -> Chart:
    traces = []
    for place, (name, curve) in enumerate(curves.items()):
        if any(stretch.count > 1 for stretch in curve):
            traces.append(_extremes(name, curve, colour(place)) | {"legendgroup": str(place)})
        if curve:
            points = {"x": [stretch.middle for stretch in curve], "y": _rounded(stretch.mean for stretch in curve)}
            style = {"mode": "lines" if len(curve) > _MARKED else "lines+markers", "marker": {"size": 5}}
            line = {"color": colour(place), "width": 1.6}
            traces.append({"name": label(name), "legendgroup": str(place), "line": line} | points | style)
    every = [stretch for curve in curves.values() for stretch in curve]
    low, high = min((s.low for s in every), default=0), max((s.high for s in every), default=0)
    return Chart(title(metric), traces, metric in _LOG_SCALED and 0 < low * _LOG_RANGE < high)


def _extremes(name: str, curve: list[Stretch], colour: str) -> Trace:
    """Each stretch's lowest and highest value at its own step, so that a mean hides no spike."""
    points = sorted({point for s in curve for point in ((s.low_step, s.low), (s.high_step, s.high))})
    return {
        "name": f"{label(name)}, extremes",
        "x": [step for step, _ in points],
        "y": _rounded(value for _, value in points),
        "mode": "lines",
        "line": {"color": colour, "width": 1},
        "opacity": 0.45,
        "showlegend": False,
    }


def _marks(incidents: list[Incident]) -> Trace:
    """Markers along the top, whose error bars are the lines down to their steps."""
    return {
        "name": "incidents",
        "x": [incident.step for incident in incidents],
        "y": [1] * len(incidents),
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"color": _ALARM, "symbol": "triangle-down", "size": 10},
        "error_y": {"type": "constant", "value": 1, "width": 0, "thickness": 1, "color": f"{_ALARM}55"},
        "cliponaxis": False,
        "text": [f"{label(incident.kind)}: {label(incident.message, 60)}" for incident in incidents],
        "hoverinfo": "x+text",
    }


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
