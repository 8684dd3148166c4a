"""The plots, as Plotly's traces. `page.js` adds the layout that they share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from drivetrain.training.reporting.curves import Bucket, Curves
from drivetrain.training.reporting.history import EvaluationTable, Incident, MetricsSummary
from drivetrain.training.reporting.text import label, title

Trace = dict[str, Any]

_COLOURS = (
    "#3b7dd8", "#e8833a", "#2fa37c", "#9a6dd7", "#d4a72c", "#3bb1c9",
    "#d9659f", "#8a9a3b", "#a1765a", "#6c7ae0", "#7d8896", "#c2574f",
)  # fmt: skip
_ALARM = "#d6403a"
MAIN = ("grad_norm", "lr", "tokens_per_second")
_MARKED = 40  # a curve with no more points than this shows each one
_LOG_SCALED = ("loss", "grad_norm", "perplexity", "seconds")
_LOG_RANGE = 50  # if their highest value is this many times their lowest


class Chart(NamedTuple):
    """One plot: its title, its traces, and whether it has a log scale and a legend."""

    title: str
    traces: list[Trace]
    log: bool = False
    legend: bool = False


def leading(metrics: MetricsSummary, incidents: Iterable[Incident]) -> list[Chart]:
    """The wide plots at the top: the loss with the incidents, and any reward, each beside its evaluations."""
    charts = []
    has_reward = "reward" in metrics.steps or ("reward", "valid") in metrics.evaluations.curves
    for name in ("loss", "reward") if has_reward else ("loss",):
        evaluated = {split: metrics.evaluations.curves.curve((name, split)) for split in ("valid", "test")}
        charts.append(line_chart(name, {"train": metrics.steps.curve(name)} | evaluated, legend=True))
    if marked := list(incidents):
        charts[0].traces.append(_marks(marked))
    return charts


def main(steps: Curves[str]) -> list[Chart]:
    """The plots of the gradient norm, the learning rate and the speed."""
    return [line_chart(name, {"train": steps.curve(name)}) for name in MAIN if name in steps]


def others(steps: Curves[str]) -> tuple[list[Chart], dict[str, float]]:
    """The plots of the remaining metrics, and the values of those that never changed."""
    names = {name: steps.varies(name) for name in steps if name not in ("loss", "reward", "round", *MAIN)}
    charts = [line_chart(name, {"train": steps.curve(name)}) for name, varies in names.items() if varies]
    return charts, {name: steps.last[name] for name, varies in names.items() if not varies}


def scores(scores: EvaluationTable) -> list[Chart]:
    """A plot for each evaluated metric that changed, with a curve for each row. The table is their legend."""
    changed = dict.fromkeys(metric for metric, row in scores.curves if scores.curves.varies((metric, row)))
    return [line_chart(metric, {row: scores.curves.curve((metric, row)) for row in scores.rows}) for metric in changed]


def shares(phases: Curves[str], names: list[str]) -> Chart:
    """Stacked bars of each phase's share of the time.

    Shares rather than seconds, in which one start-up or save would dwarf every step.
    """
    walls = {index: sum(s.total for s in each.values()) for index, each in sorted(phases.buckets.items())}
    walls = {index: wall for index, wall in walls.items() if wall > 1e-9}
    middles = [index * phases.width + (phases.width + 1) / 2 for index in walls]
    traces = []
    for place, name in enumerate(names):
        found = [(phases.buckets[index].get(name), wall) for index, wall in walls.items()]
        parts = _rounded(100 * bucket.total / wall if bucket else 0 for bucket, wall in found)
        style = {"type": "bar", "width": phases.width, "marker": {"color": colour(place)}}
        traces.append({"name": label(name), "x": middles, "y": parts, "yhoverformat": ".1f"} | style)
    return Chart("Share of the time, %", traces)


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def run_colour(place: int) -> str:
    """A colour that no earlier place has. Beyond the palette, hues are a golden angle apart."""
    return colour(place) if place < len(_COLOURS) else f"hsl({place * 137.5 % 360:.0f}, 60%, 45%)"


def line_chart(
    metric: str, curves: dict[str, list[Bucket]], legend: bool = False, colour: Callable[[int], str] = colour
) -> Chart:
    """One metric's named curves in one plot. A curve's colour follows from its place, even if others are empty."""
    traces = []
    for place, (name, curve) in enumerate(curves.items()):
        group = {"legendgroup": str(place)}
        if any(bucket.count > 1 for bucket in curve):
            # Each bucket's lowest and highest value at its own step, so that a mean hides no spike.
            extremes = sorted({point for b in curve for point in ((b.low_step, b.low), (b.high_step, b.high))})
            pale = {"mode": "lines", "opacity": 0.45, "showlegend": False}
            traces.append(_line(f"{label(name)}, extremes", extremes, colour(place), 1) | pale | group)
        if curve:
            means = [(bucket.middle, bucket.mean) for bucket in curve]
            style = {"mode": "lines" if len(curve) > _MARKED else "lines+markers", "marker": {"size": 5}}
            traces.append(_line(label(name), means, colour(place), 1.6) | style | group)
    every = [bucket for curve in curves.values() for bucket in curve]
    low, high = min((b.low for b in every), default=0), max((b.high for b in every), default=0)
    return Chart(title(metric), traces, metric in _LOG_SCALED and 0 < low * _LOG_RANGE < high, legend)


def _line(name: str, points: list[tuple[int, float]], colour: str, width: float) -> Trace:
    steps, values = zip(*points, strict=True)
    return {"name": name, "x": steps, "y": _rounded(values), "line": {"color": colour, "width": width}}


def _marks(incidents: list[Incident]) -> Trace:
    """The incidents, as markers along the top whose error bars are the lines down to their steps."""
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
