"""Which samples each step takes, while the batch grows as in Megatron."""

from bisect import bisect_left
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from drivetrain.recipes.pretrain.config import PretrainTrainConfig


class BatchSchedule:
    """The batch size schedule of `pretrain`: the range of samples for each step."""

    def __init__(self, settings: "PretrainTrainConfig", samples: int) -> None:
        """`samples` are those of the epochs, whose last batch may be short. The settings can replace that number."""
        samples = settings.samples or samples
        self.size, self._starts = settings.batch_size, [0]
        first, increment, over = settings.ramp or (self.size, 1, 0)
        while first < self.size and self._starts[-1] < over:
            if len(self._starts) > settings.steps if settings.steps else self._starts[-1] >= samples:
                break
            raises = int(self._starts[-1] / (over / ((self.size - first) // increment)))
            self._starts.append(self._starts[-1] + first + raises * increment)
        self.samples = self._start(settings.steps) if settings.steps else samples
        self.steps = len(self._starts) - 1 + max(0, -(-(self.samples - self._starts[-1]) // self.size))
        if settings.samples and self._start(self.steps) > samples:  # Megatron leaves out a last short batch
            self.steps -= 1

    def of(self, step: int) -> range:
        """The numbers of a step's samples."""
        return range(self._start(step - 1), min(self._start(step), self.samples))

    def steps_over(self, samples: int) -> int | None:
        """How many steps take exactly that many."""
        steps = bisect_left(range(samples + 1), samples, key=self._start)
        return steps if self._start(steps) == samples else None

    def _start(self, done: int) -> int:
        """The samples that this many steps have taken."""
        ramped = min(done, len(self._starts) - 1)
        return self._starts[ramped] + (done - ramped) * self.size
