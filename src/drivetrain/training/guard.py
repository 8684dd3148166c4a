"""Takes a step again if its numbers are bad, to tell a fault of the hardware from one of the data."""

import heapq
import math
import socket
import statistics
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from drivetrain.activity import written_off
from drivetrain.config.run import RunConfig
from drivetrain.console import plural
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import Loss
from drivetrain.engine.step_result import Metrics, StepResult, read_values
from drivetrain.errors import Diverged
from drivetrain.parallel.comm_stats import first_to_differ, read_trace
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import not_finite

_WINDOW, _FEWEST = 50, 10  # the steps that a loss is compared with
_LEAST_SPREAD = 0.05  # a loss may have stood still, as a preference loss does at first
_NAMED = 5  # examples


@dataclass(frozen=True)
class Update:
    """What one step of a recipe trained on, and how that went."""

    examples: Sequence[Example]
    loss: Loss
    result: StepResult | None  # None if there were no examples


@dataclass(frozen=True)
class Attempt:
    """One try at a step."""

    update: Update
    values: Metrics  # all that goes into the step's line
    trace: list[Any]  # of this rank's collectives

    @property
    def update_skipped(self) -> bool:
        """Whether the engine left the update out."""
        return self.update.result is not None and not self.update.result.applied

    @property
    def fault(self) -> str | None:
        return not_finite(self.values)


class Guard:
    """Decides whether a step stands, is replayed or is skipped.

    All that it knows follows from the logged steps, so a resumed run decides as an unbroken one does.
    """

    def __init__(
        self, settings: RunConfig, prefix: str, policy: Engine, steps: list[Metrics], incidents: Incidents
    ) -> None:
        """`steps` has the lines logged so far. `prefix` is what the user's keys for this optimizer start with."""
        self.settings, self.prefix, self.policy, self.incidents = settings, prefix, policy, incidents
        losses = [line["loss"] for line in steps if line["loss"] is not None][-_WINDOW:]
        known = losses, sum("skipped" in line for line in steps), incidents.has("transient")
        losses, self.skips, had_transient = policy.mesh.world.broadcast_object(known)
        self.traces = settings.trace_collectives or had_transient
        """Whether attempts should trace their collectives."""
        self._losses = deque[float](losses, _WINDOW)

    def take(
        self,
        step: int,
        attempt: Callable[[float], Generator[Sequence[Example], None, Attempt]],
        undo: Callable[[], None],
    ) -> Generator[Sequence[Example], None, Metrics]:
        """Makes one or two attempts at a step, and returns its values.

        `attempt` takes the highest loss to update on. `undo` takes back all that it did besides the update.
        """
        max_loss, write_off = self._max_loss(), written_off("replays")
        first = yield from attempt(max_loss)
        if not first.update_skipped:
            return self._accepted(first.values)
        self._take_back(first)
        undo()
        write_off()
        second = yield from attempt(math.inf if self.settings.on_spike == "train" else max_loss)
        if second.update_skipped or (second.values["loss"] is not None and second.values["loss"] > max_loss):
            return self._repeated(step, second, undo)
        what = f"step {step}: {self._described(first)}, but not when the step was replayed"
        self.incidents.warn("transient", step, f"{what}. {self._blamed(first, second)}; the good result is used")
        self.traces = True
        return self._accepted(second.values)

    def _take_back(self, bad: Attempt) -> None:
        if bad.update.result and bad.update_skipped:
            self.policy.rewind_step(bad.update.result)

    def _accepted(self, values: Metrics) -> Metrics:
        if values["loss"] is not None:
            self._losses.append(values["loss"])
        return values

    def _max_loss(self) -> float:
        """The loss above which a step counts as a spike."""
        if not self.settings.spike or len(self._losses) < _FEWEST:
            return math.inf
        mean = statistics.fmean(self._losses)
        spread = math.hypot(*(loss - mean for loss in self._losses)) / math.sqrt(len(self._losses))
        return max(self._losses) + self.settings.spike * max(spread, _LEAST_SPREAD)

    def _described(self, bad: Attempt) -> str:
        if bad.fault:
            return bad.fault
        before = f"at most {max(self._losses):.4g} in the last {len(self._losses)} steps"
        return f"the loss is {bad.values['loss']:.4g}, after {before}"

    def _blamed(self, first: Attempt, second: Attempt) -> str:
        """Which rank's fault it was, going by where the two attempts' traces first differ."""
        world, rewards = self.policy.mesh.world, {each.values.get("reward") for each in (first, second)}
        if len(rewards - {None}) > 1:
            return "The replay had other rewards, so either those are random or a fault changed the replies"
        if world.size > 1 and not self.traces:
            return "It was a transient fault. The collectives are traced from here on, so the next names its rank"
        mine = socket.gethostname(), read_trace(first.trace), read_trace(second.trace)
        hosts, *traces = zip(*world.all_gather_object(mine), strict=True)
        ranks = first_to_differ(list(zip(*traces, strict=True))) if len(hosts) > 1 else [0]
        named = " and ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:8])
        return f"It was a transient fault of {named}" if ranks else "No one rank began the difference"

    def _repeated(self, step: int, bad: Attempt, undo: Callable[[], None]) -> Metrics:
        """Trains on, skips or stops at a step whose replay was bad too."""
        self._take_back(bad)
        what = f"{self._described(bad)}, and again when the step was replayed. {_suspects(self.policy, bad)}"
        if not bad.update_skipped:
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
            return kept | self.policy.skip() | {"skipped": True}
        undo()
        raise Diverged(f"{what}. {advice}; if the data is sound, try a lower {self.prefix}optim.lr in a new run.dir")


def _suspects(policy: Engine, bad: Attempt) -> str:
    """Names the examples that cause a bad step. It bisects the batch, the worst part first."""
    examples, loss = bad.update.examples, bad.update.loss
    found, order = list[Example](), count()
    # The weights have moved on if the step was trained on.
    whole = (bad.values if bad.update_skipped else read_values(policy.probe(examples, loss)))["loss"]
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
