"""What an optimizer step returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from drivetrain.kernels.devices import widest_float
from drivetrain.kernels.gpu.graphs import read_later

Metrics = dict[str, Any]
"""Numbers by name, or None where there is no such number. Tensors stay on the device until someone reads them."""


class LaterValues:
    """Metrics on their way to the host, which can read them while the device does what was queued after them."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._names = [name for name, value in metrics.items() if isinstance(value, Tensor)]
        values = [metrics[name].to(widest_float(metrics[name].device)) for name in self._names]
        self._read = read_later(torch.stack(values) if values else torch.zeros(0))

    def read(self) -> Metrics:
        return self._metrics | dict(zip(self._names, self._read().tolist(), strict=True))


def read_values(metrics: Metrics) -> Metrics:
    """The metrics with floats in place of tensors. It waits for the device once, for all of them."""
    return LaterValues(metrics).read()


@dataclass(frozen=True)
class StepResult:
    """The outcome of `Engine.step`. The host waits for the device only once `metrics` or `applied` is read.

    Even then it does not wait for the update itself, which thus overlaps the host's work on the next batch.
    """

    lr: float
    values: LaterValues
    last_expert_load: Tensor | None  # as it was before the step, for `Engine.rewind_step`

    @cached_property
    def metrics(self) -> Metrics:
        """The losses that `step` was given, `grad_norm` before clipping, and `lr`."""
        return {name: value for name, value in self.values.read().items() if name != "applied"} | {"lr": self.lr}

    @cached_property
    def applied(self) -> bool:
        """False if the weights were left as they were, because a number was bad."""
        return bool(self.values.read()["applied"])
