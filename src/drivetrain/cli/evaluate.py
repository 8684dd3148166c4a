"""`evaluate` on a task at the terminal: the table of scores, and the file of replies."""

import argparse
import json
import math
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from drivetrain import api
from drivetrain.cli.output import writable, write
from drivetrain.console import log, output, plural, printable
from drivetrain.results import Estimate, TaskEvaluation
from drivetrain.storage import writing

FORMAT_VERSION = 1
_FOLDER = Path("runs/evaluate")


def evaluate_task(arguments: argparse.Namespace) -> None:
    """Scores the model, saves its replies and prints the result."""
    path = writable("--output", arguments.output, arguments.data) if arguments.output else None
    choices = {key: getattr(arguments, key) for key in ("reward", "against", "search")}
    result = api.evaluate(arguments.model, arguments.data, settings=arguments.overrides, **choices)
    from drivetrain.launch import torchrun

    if torchrun.is_nonzero_rank():
        return
    assert isinstance(result, TaskEvaluation)
    if arguments.json:
        scores = asdict(replace(result, rows=[], against=result.against and replace(result.against, rows=[])))
        for each in filter(None, (scores, scores["against"])):
            each["rows"] = len(result.rows)
        print(json.dumps(scores))
    else:
        output.print(printable("\n".join(_table(result, arguments.model, arguments.against))))
    path = path or _unused_name(Path(arguments.data).stem)
    write(
        path, "".join(json.dumps({"format_version": FORMAT_VERSION} | _plain(line)) + "\n" for line in _lines(result))
    )
    log.info(f"The replies are in {path}")


def _table(result: TaskEvaluation, model: str, against: str | None) -> list[str]:
    """The scores with their intervals, and below them the other metrics."""
    rows = [["", model, *([against, "lead"] if against else [])]]
    for name, score in result.scores.items():
        rows.append([name, _cell(score)])
        if result.against and result.leads:
            lead = result.leads[name]
            rows[-1] += [_cell(result.against.scores[name]), _cell(lead, "+") + " *" * (lead.low > 0 or lead.high < 0)]
    for name, value in result.metrics.items():
        theirs = [f"{result.against.metrics.get(name, math.nan):.4g}", ""] if result.against else []
        rows.append([name, f"{value:.4g}", *theirs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading = (
        f"{plural(len(result.rows), 'row')}, {plural(result.samples, 'sample')} each, with 95% bootstrap intervals"
    )
    heading += "; * marks a lead whose interval excludes 0" * bool(against)
    return [heading, "", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]


def _cell(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.mean:{sign}.3f} [{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _lines(result: TaskEvaluation) -> list[dict[str, Any]]:
    """Each row with its replies, and any second model's."""
    if not result.against:
        return result.rows
    return [
        ours | {"against": theirs["completions"]} for ours, theirs in zip(result.rows, result.against.rows, strict=True)
    ]


def _plain(value: Any) -> Any:
    """A value as JSON can hold it. A row's bytes, such as an image's, are left out."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _unused_name(stem: str) -> Path:
    with writing(_FOLDER):
        _FOLDER.mkdir(parents=True, exist_ok=True)
    return next(path for number in count(1) if not (path := _FOLDER / f"{stem:.100}-{number}.jsonl").exists())
