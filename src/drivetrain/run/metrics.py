"""`metrics.jsonl`, and the one place where a step's numbers are read from the device."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from drivetrain.engine.engine import Metrics
from drivetrain.errors import InputError
from drivetrain.formats.storage import publish, writing


def read_values(metrics: Metrics) -> dict[str, float]:
    """Waits for the device once, for all the values."""
    tensors = {name: value.double() for name, value in metrics.items() if isinstance(value, torch.Tensor)}
    values = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
    return {name: values[name] if isinstance(value, torch.Tensor) else value for name, value in metrics.items()}


class MetricsLog:
    def __init__(self, path: Path | None, step: int) -> None:
        """Keeps the lines up to the step resumed from, as later steps are about to be taken again.

        With no path, as on all ranks but one, lines are only kept in memory.
        """
        self.path = path
        self.lines: list[dict[str, Any]] = []
        if path is None:
            return
        written = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a crash can tear the last line
        for number, text in enumerate(written, 1):
            try:
                line = json.loads(text)
                if line["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                if not step or (self.lines and self.lines[-1]["step"] == step):
                    break
                raise InputError(f"{path}:{number}: this line is damaged; remove it to resume") from None
            self.lines.append(line)
        with publish(path) as file:
            file.write_text("".join(json.dumps(line) + "\n" for line in self.lines))

    def append(self, line: dict[str, Any]) -> None:
        if self.path:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(line, allow_nan=False) + "\n")
        self.lines.append(line)

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "loss" in line]

    def best_loss(self) -> float:
        """Of the model that was last kept as the best."""
        return min((line["eval"]["loss"] for line in self.lines if line.get("best")), default=math.inf)
