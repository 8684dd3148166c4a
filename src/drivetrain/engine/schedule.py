"""The learning-rate schedule."""

import math

from drivetrain.config.sections import OptimConfig
from drivetrain.errors import InputError


class LrSchedule:
    """A linear warm-up, and then a constant rate or a decay: cosine, linear or WSD.

    As in transformers and Megatron, a step's rate follows from the steps before it, so a warm-up starts at zero.
    """

    def __init__(self, settings: OptimConfig, steps: int, done: int = 0) -> None:
        """`done` counts the steps that were taken elsewhere."""
        self.settings, self.start_step = settings, done
        self.warmup = settings.warmup_steps or math.ceil(steps * (settings.warmup_ratio or 0))
        self.decay_start, self.decay_end = self.warmup, settings.decay_steps or steps
        if settings.schedule == "wsd":
            self.decay_start = steps - (settings.decay_steps or min(math.ceil(steps / 10), max(steps - self.warmup, 0)))
            self.decay_end = steps
        if settings.min_lr > settings.lr:  # only here is the default rate final
            raise InputError(f"optim.min_lr ({settings.min_lr:g}) is above optim.lr ({settings.lr:g})")
        if settings.decay_steps and settings.schedule == "constant":
            raise InputError("optim.decay_steps has no effect on a constant schedule")
        if settings.decay_steps and not self.warmup <= self.decay_start < self.decay_end:
            raise InputError(
                f"optim.decay_steps ({settings.decay_steps}) does not leave room for a decay after "
                f"{self.warmup} warm-up steps, in a {settings.schedule} schedule of {steps}"
            )
        if settings.lr and self.warmup and steps == 1:
            raise InputError("this run would learn nothing: it has one step, and a warm-up starts at a rate of zero")

    def __call__(self, step: int, peak: float | None = None) -> float:
        """A step's rate, or that of the same schedule scaled to another peak."""
        done, floor = step - 1, self.settings.min_lr
        if peak is None:
            peak = self.settings.lr
        elif floor:
            floor *= peak / self.settings.lr
        if done < self.warmup:
            return peak * done / self.warmup
        if self.settings.schedule == "constant" or done <= self.decay_start:
            return peak
        progress = min((done - self.decay_start) / (self.decay_end - self.decay_start), 1)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.settings.schedule == "cosine" else 1 - progress
        return floor + (peak - floor) * left
