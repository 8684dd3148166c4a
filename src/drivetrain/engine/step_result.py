"""What an optimizer step returns."""

from collections import defaultdict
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
        by_device = defaultdict[torch.device, dict[str, Tensor]](dict)  # a user's recipe may also log the host's
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                by_device[value.device][name] = value.to(widest_float(value.device))
        self._metrics = metrics
        self._reads = [(list(own), read_later(torch.stack(list(own.values())))) for own in by_device.values()]

    def read(self) -> Metrics:
        found = dict(self._metrics)
        for names, read in self._reads:
            found.update(zip(names, read().tolist(), strict=True))
        return found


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
