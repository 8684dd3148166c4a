"""Takes a step again if its numbers are bad, to tell a fault of the hardware from one of the data."""

import heapq
import math
import socket
import statistics
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count
from typing import Any

from drivetrain.activity import written_off
from drivetrain.config.run import RunConfig
from drivetrain.console import plural
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine, Metrics
from drivetrain.errors import Diverged
from drivetrain.parallel.comm_stats import comm_stats, first_to_differ, read_trace
from drivetrain.parallel.mesh import Mesh
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import not_finite, read_values

_WINDOW, _FEWEST = 50, 10  # the steps that a loss is compared with
_LEAST_SPREAD = 0.05  # a loss may have stood still, as a preference loss does at first
_NAMED = 5  # examples


@dataclass(frozen=True)
class _Try:
    values: Metrics
    held: bool
    given: list[Any]

    @property
    def fault(self) -> str | None:
        return not_finite(self.values)


class Guard:
    """All that it knows follows from the logged steps, so a resumed run decides as an unbroken one does."""

    def __init__(
        self, settings: RunConfig, prefix: str, mesh: Mesh, steps: list[Metrics], incidents: Incidents
    ) -> None:
        """`prefix` is that of the optimizer's keys."""
        self.settings, self.prefix, self.mesh, self.incidents = settings, prefix, mesh, incidents
        losses = [line["loss"] for line in steps if line["loss"] is not None][-_WINDOW:]
        losses, self.skips = mesh.world.broadcast_object((losses, sum("skipped" in line for line in steps)))
        self._losses = deque[float](losses, _WINDOW)

    def take(
        self,
        policy: Engine,
        step: int,
        examples: list[Example],
        logged: Callable[[], Metrics],
        undo: Callable[[], None],
    ) -> Generator[list[Example], None, Metrics]:
        """Yields the examples once or twice, and returns the step's values.

        `logged` gives the metrics of the loop's body, and `undo` takes back all that it did besides the update.
        """

        def attempt(max_loss: float) -> Generator[list[Example], None, _Try]:
            policy.max_loss = max_loss
            with comm_stats.tracing() as given:
                yield examples
            values = read_values(policy.read_early(logged()))
            return _Try(values, bool(values.pop("held", False)), given)

        max_loss, write_off = self._ceiling(), written_off("replays")
        first = last = yield from attempt(max_loss)
        if first.held:
            policy.retract()
            undo()
            write_off()
            last = yield from attempt(math.inf if self.settings.on_spike == "train" else max_loss)
            if last.held or (last.values["loss"] is not None and last.values["loss"] > max_loss):
                return self._repeated(policy, step, last, undo)
            what = f"step {step}: {self._described(first)}, but not when the step was replayed"
            self.incidents.warn("transient", step, f"{what}. {self._blamed(first, last)}; the good result is used")
        return self._accepted(last.values)

    def _accepted(self, values: Metrics) -> Metrics:
        if values["loss"] is not None:
            self._losses.append(values["loss"])
        return values

    def _ceiling(self) -> float:
        if not self.settings.spike or len(self._losses) < _FEWEST:
            return math.inf
        mean = statistics.fmean(self._losses)
        spread = math.hypot(*(loss - mean for loss in self._losses)) / math.sqrt(len(self._losses))
        return max(self._losses) + self.settings.spike * max(spread, _LEAST_SPREAD)

    def _described(self, bad: _Try) -> str:
        return bad.fault or (
            f"the loss is {bad.values['loss']:.4g}, "
            f"after at most {max(self._losses):.4g} in the last {len(self._losses)} steps"
        )

    def _blamed(self, first: _Try, second: _Try) -> str:
        hosts, *traces = zip(
            *self.mesh.world.all_gather_object(
                (socket.gethostname(), read_trace(first.given), read_trace(second.given))
            ),
            strict=True,
        )
        ranks = first_to_differ(list(zip(*traces, strict=True))) if len(hosts) > 1 else [0]
        named = " and ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:8])
        return f"It was a transient fault of {named}" if ranks else "No one rank began the difference"

    def _repeated(self, policy: Engine, step: int, bad: _Try, undo: Callable[[], None]) -> Metrics:
        if bad.held:
            policy.retract()
        what = f"{self._described(bad)}, and again when the step was replayed. {_suspects(policy, bad)}"
        if not bad.held:
            self.incidents.warn("spike", step, f"step {step}: {what}. It was trained on, as run.on_spike says")
            return self._accepted(bad.values)

        key = "on_nonfinite" if bad.fault else "on_spike"
        if getattr(self.settings, key) == "stop":
            advice = f"To pass over such steps, set run.{key} to skip"
        elif self.skips >= self.settings.max_skips:
            advice = f"run.max_skips allows no more than {plural(self.settings.max_skips, 'skipped step')}"
        else:
            self.skips += 1
            counted = f"{self.skips} of at most {self.settings.max_skips}"
            self.incidents.warn("skipped", step, f"step {step}: {what}. The step is skipped ({counted})")
            kept = {name: None if not_finite({name: value}) else value for name, value in bad.values.items()}
            return kept | policy.skip() | {"skipped": True}
        undo()
        raise Diverged(f"{what}. {advice}; if the data is sound, try a lower {self.prefix}optim.lr in a new run.dir")


def _suspects(policy: Engine, bad: _Try) -> str:
    """Halves the batch again and again, the worst part first."""
    assert policy.last_batch
    (examples, loss), found, order = policy.last_batch, list[Example](), count()
    # The weights have moved on if the step was trained on.
    whole = (bad.values if bad.held else read_values(policy.probe(examples, loss)))["loss"]
    parts, all_bad = [(0.0, next(order), examples)], len(examples) > 1
    while parts and len(found) < _NAMED:
        *_, part = heapq.heappop(parts)
        worse = []
        for half in (part[: len(part) // 2], part[len(part) // 2 :]) if len(part) > 1 else ():
            values = read_values(policy.probe(half, loss))
            if not_finite(values) or (not bad.fault and values["loss"] >= whole):
                worse.append((-math.inf if not_finite(values) else -values["loss"], -next(order), half))
        all_bad &= len(worse) == 2 or len(part) == 1
        found += [] if worse else part
        for each in worse:
            heapq.heappush(parts, each)
    places = ", ".join(list(dict.fromkeys(example.origin for example in found))[:_NAMED])
    if all_bad and bad.fault:
        return f"So it is for every example that was tried, such as {places}, which points to the weights"
    return f"It comes from {places}{' and perhaps more' * bool(parts or found[_NAMED:])}"
