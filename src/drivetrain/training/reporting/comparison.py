"""One page for several runs: their curves overlaid, their results, and the settings in which they differ."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from drivetrain.training.reporting import charts
from drivetrain.training.reporting.charts import Chart
from drivetrain.training.reporting.curves import Curves
from drivetrain.training.reporting.overview import RunOverview, read_run
from drivetrain.training.reporting.page import write_page
from drivetrain.training.reporting.text import duration, number, title

_LEADING = ("loss", "reward")
_BOOKKEEPING = ("started", "cwd", "run.dir", "fingerprints")  # they differ between runs without being choices
_MAX_SETTINGS = 300


def write_comparison(folders: list[Path], path: Path) -> Path:
    """Writes the page. A run that is named twice is shown once."""
    with ExitStack() as stack:
        read = {run.folder: run for run in (stack.enter_context(read_run(folder)) for folder in folders)}
        runs = dict(zip(distinct_names(list(read)), read.values(), strict=True))
        notes = [f"{name}: {note}" for name, run in runs.items() for note in run.notes]
        steps = {name: run.metrics.steps for name, run in runs.items()}
        metrics = [metric for metric in _keys(steps) if metric != "round"]
        others = [metric for metric in metrics if metric not in (*_LEADING, *charts.MAIN) and _varies(metric, steps)]
        return write_page(
            path,
            "comparison.html",
            notes,
            runs=runs,
            results=_results(list(runs.values())),
            settings=_differing_settings(list(runs.values())),
            leading=[_overlay(metric, metric, steps) for metric in _LEADING if metric in metrics],
            main=[_overlay(metric, metric, steps) for metric in charts.MAIN if metric in metrics],
            others=[_overlay(metric, metric, steps) for metric in others],
            evaluations=_evaluations({name: run.metrics.evaluations.curves for name, run in runs.items()}),
            directions=_evaluations({name: run.metrics.directions.curves for name, run in runs.items()}),
        )


def distinct_names(folders: list[Path]) -> Iterator[str]:
    """Each folder's name, after as many of its parents as tell it from the others."""
    for folder in folders:
        length = 1
        while any(other != folder and other.parts[-length:] == folder.parts[-length:] for other in folders):
            length += 1
        yield str(Path(*folder.parts[-length:]))


def _keys(curves: dict[str, Curves[Any]]) -> list[Any]:
    """The keys that any run has a curve of."""
    return list(dict.fromkeys(key for each in curves.values() for key in each))


def _varies(key: str, curves: dict[str, Curves[Any]]) -> bool:
    """Whether a metric changes within a run, or differs between those that have it."""
    having = [each for each in curves.values() if key in each]
    return any(each.varies(key) for each in having) or len({each.first[key] for each in having}) > 1


def _overlay(metric: str, key: Any, curves: dict[str, Curves[Any]]) -> Chart:
    """A plot with each run's curve under that key."""
    named = {name: each.curve(key) for name, each in curves.items()}
    return charts.line_chart(metric, named, legend=metric == key and metric in _LEADING, colour=charts.run_colour)


def _evaluations(curves: dict[str, Curves[Any]]) -> list[Chart]:
    """A plot for each metric of each split, set, group or direction."""
    plots = {(metric, row): _overlay(metric, (metric, row), curves) for metric, row in _keys(curves)}
    return [chart._replace(title=f"{chart.title}, {row}") for (_, row), chart in plots.items()]


def _results(runs: list[RunOverview]) -> dict[str, list[str]]:
    """The table of results by column, with a cell for each run. A column that no run has a figure for is left out."""
    rows = [dict(_figures(run)) for run in runs]
    columns = ("Steps", "Final loss", "Final reward", "Best evaluation", "Tokens per second", "Time")
    return {name: [row.get(name, "") for row in rows] for name in columns if any(name in row for row in rows)}


def _figures(run: RunOverview) -> Iterator[tuple[str, str]]:
    """A run's cells in the table of results, each after its column."""
    metrics, steps, total = run.metrics, run.metrics.steps, run.settings.get("total_steps")
    planned = f" of {total:,}" if isinstance(total, int) and total != metrics.step else ""
    yield "Steps", f"{metrics.step:,}{planned}"
    yield from ((f"Final {name}", number(steps.last[name])) for name in _LEADING if name in steps)
    valid = metrics.evaluations.rows.get("valid")
    if valid and (name := valid.headline) and (curve := metrics.evaluations.curves.curve((name, "valid"))):
        whole = sum(curve[1:], curve[0])
        value, step = (whole.low, whole.low_step) if name == "loss" else (whole.high, whole.high_step)
        yield "Best evaluation", f"{title(name)} {number(value)} at step {step:,}"
    if (seconds := steps.total("seconds")) > 1e-9:
        yield "Tokens per second", number(steps.total("tokens") / seconds)
        yield "Time", duration(sum(run.timings.totals().values()) or seconds)


def _differing_settings(runs: list[RunOverview]) -> dict[str, list[str]]:
    """Each run's value, as JSON, for the keys whose values differ. A run that has no config yet has no say."""
    differing = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key) for run in runs]
        cells = ["" if value in (None, []) else json.dumps(value, ensure_ascii=False) for value in values]
        configured = {cell for cell, run in zip(cells, runs, strict=True) if run.settings}
        if len(configured) > 1 and key not in _BOOKKEEPING and key.partition(".")[0] not in _BOOKKEEPING:
            differing[key] = cells
    return dict(list(differing.items())[:_MAX_SETTINGS])
