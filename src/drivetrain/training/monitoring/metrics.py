"""The logs that have lines for each step: `metrics.jsonl`, `timings.jsonl` and `samples.jsonl`."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from drivetrain.engine.step_result import Metrics
from drivetrain.errors import InputError, RetryableError
from drivetrain.storage import publish, writing
from drivetrain.training.monitoring.sinks import Sink, numbers


def not_finite(values: Metrics) -> str | None:
    """Names the first value that is not finite, if there is one."""
    bad = (name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value))
    return next((f"{name} is {values[name]}" for name in bad), None)


def finite(values: Metrics, where: str = "") -> Metrics:
    """The values, unless one is not finite. This is for numbers that no replay covers."""
    if fault := not_finite(values):
        raise RetryableError(fault + where)
    return values


def validation_score(values: Metrics) -> float:
    """An evaluation as one number, of which less is better."""
    if "reward" in values:
        return math.inf if values["reward"] is None else -values["reward"]
    return values["loss"] if "loss" in values else -values["chrf" if "chrf" in values else "round_trip"]


class StepLog:
    """JSON lines that each name their step. With no path, as on all ranks but one, it writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def rewind(self, step: int, leniently: bool = False) -> list[dict[str, Any]]:
        """Keeps the lines up to the step resumed from, as later steps are about to be taken again."""
        lines: list[dict[str, Any]] = []
        if self.path is None or not self.path.exists():
            return lines
        written = self.path.read_bytes().split(b"\n")[:-1] if step else []  # a crash can tear the last line
        for number, text in enumerate(written, 1):
            try:
                line = json.loads(text)
                if line["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                if leniently or (lines and lines[-1]["step"] == step):
                    break
                raise InputError(f"{self.path}:{number}: this line is damaged; remove it to resume") from None
            lines.append(line)
        with publish(self.path) as file:
            file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return lines

    def append(self, line: dict[str, Any]) -> None:
        if self.path:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(line, allow_nan=False) + "\n")

    def mark(self) -> Callable[[], None]:
        """A function that removes the lines which are appended from now on."""
        size = self.path.stat().st_size if self.path and self.path.exists() else 0

        def cut() -> None:
            if self.path and self.path.exists():
                with writing(self.path):
                    os.truncate(self.path, size)

        return cut


class MetricsLog(StepLog):
    """`metrics.jsonl`, whose lines are also kept in memory and copied to the sinks."""

    def __init__(self, path: Path | None, step: int, sinks: Sequence[Sink] = ()) -> None:
        super().__init__(path)
        self.lines, self.sinks = self.rewind(step), sinks
        if path:
            with writing(path):
                path.touch()

    def append(self, line: dict[str, Any]) -> None:
        super().append(line)
        self.lines.append(line)
        for sink in self.sinks:
            sink(line["step"], numbers(line))

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "loss" in line]

    def evaluated(self, step: int, split: str) -> bool:
        return any(line["step"] == step and line.get("split") == split for line in self.lines)

    def evaluations_since_best(self) -> int:
        """How many validations have followed the first with the best `validation_score`."""
        scores = [validation_score(line["eval"]) for line in self.lines if line.get("split") == "valid"]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0

    def best_score(self) -> float:
        """The `validation_score` of the model which was last kept as the best."""
        return min((validation_score(line["eval"]) for line in self.lines if line.get("best")), default=math.inf)
