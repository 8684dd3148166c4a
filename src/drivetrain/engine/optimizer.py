"""Fused AdamW, and Muon if asked for. Clipping and the guard against non-finite gradients stay on the device."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from drivetrain.checkpoints.moments import SCALES
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import TOKEN_RATE_FACTOR
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.muon import Muon
from drivetrain.engine.narrow_state import NarrowState
from drivetrain.engine.schedule import LrSchedule
from drivetrain.kernels.devices import has_fused_adamw
from drivetrain.model.lora import TOKEN_ROWS
from drivetrain.model.names import VISION
from drivetrain.model.roles import Role
from drivetrain.parallel.weights import ParallelModel


class Optimizer:
    """The optimizer's state and step, for this rank's master weights."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        roles: Mapping[str, Role],
        schedule: LrSchedule,
        muon: Muon | None = None,
        vision_lr: float | None = None,
        narrow: NarrowState | None = None,
    ) -> None:
        self.roles, self.schedule, self.muon, self.vision_lr = roles, schedule, muon, vision_lr
        self.settings: OptimConfig = schedule.settings
        self.steps = schedule.start_step
        self.skipped = schedule.start_step  # steps that count for the schedule and not for Adam, as it made no update
        self.inherited = 0  # the updates that another trainer made with these moments
        self._adam = [name for name in weights if not (muon and name in muon.names)]
        self.narrow = narrow
        if narrow:
            self.moments = narrow.moments
        else:
            self.moments = {"exp_avg": {name: torch.zeros_like(weight) for name, weight in weights.items()}}
            self.moments["exp_avg_sq"] = {name: torch.zeros_like(weights[name]) for name in self._adam}

    @property
    def state(self) -> dict[str, dict[str, Tensor]]:
        """Its tensors by a checkpoint's groups: the moments, and the scales of those that are in 8 bits."""
        if self.narrow and self.settings.state == "int8":
            return self.moments | {group + SCALES: scales for group, scales in self.narrow.scales.items()}
        return self.moments

    @torch.no_grad()
    def step(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], norm: Tensor) -> float:
        """Clips and applies the gradients, and returns the learning rate. It never waits for the device.

        If the gradient's norm is not finite, nothing is changed.
        """
        settings = self.settings
        lr, vision_lr = self.schedule(self.steps + 1), self.schedule(self.steps + 1, self.vision_lr)
        divisor, finite = ((norm + 1e-6) / settings.clip).clamp(min=1) if settings.clip else None, norm.isfinite()
        if self.muon:
            self.muon.step(weights, gradients, self.moments["exp_avg"], settings, lr * finite, divisor, finite)
        groups: dict[tuple[bool, float], list[str]] = {}
        for name in (name for name in self._adam if weights[name].numel()):
            is_token = name.endswith(TOKEN_ROWS)
            rate = vision_lr if name.startswith(VISION) else lr * TOKEN_RATE_FACTOR if is_token else lr
            groups.setdefault((self.roles[name].decays, rate), []).append(name)
        for (decayed, rate), names in groups.items():
            update = partial(self._adamw, rate, settings.weight_decay if decayed else 0, divisor, norm)
            if self.narrow:
                for name in names:
                    self.narrow.update(name, weights[name], gradients[name], update, self.steps, finite)
            else:
                update(*([each[name] for name in names] for each in (weights, gradients, *self.moments.values())))
        self.steps += 1
        return lr

    def skip(self) -> float:
        """Advances the schedule by a step that makes no update, and returns its learning rate."""
        self.steps, self.skipped = self.steps + 1, self.skipped + 1
        return self.schedule(self.steps)

    def _adamw(self, lr: float, decay: float, divisor: Tensor | None, norm: Tensor, *tensors: list[Tensor]) -> None:
        """One update of fp32 weights, given with their gradients and their two moments. It is fused if it can be."""
        weights, gradients, exp_avgs, exp_avg_sqs = tensors
        fused, count = has_fused_adamw(weights[0].device), self.inherited + self.steps - self.skipped
        if not fused:
            if not norm.isfinite():
                return
            if divisor is not None:
                torch._foreach_div_(gradients, divisor)
        updates = norm.new_full([len(weights)], count, device=norm.device if fused else "cpu")
        adamw(
            params=weights,
            grads=gradients,
            exp_avgs=exp_avgs,
            exp_avg_sqs=exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=list(updates.unbind()),
            fused=fused,
            grad_scale=divisor if fused else None,
            found_inf=(~norm.isfinite()).float() if fused else None,
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self.settings.eps,
            maximize=False,
        )


def make_optimizer(weights: ParallelModel, schedule: LrSchedule, source: ModelSource) -> Optimizer:
    """The optimizer that the schedule's settings ask for, for this rank's part of the source's model."""
    settings = schedule.settings
    muon = Muon(weights, weights.dtype) if settings.name == "muon" else None
    narrow = NarrowState(weights, settings, source.seed) if settings.is_narrow else None
    return Optimizer(weights.optimized, weights.roles, schedule, muon, source.vision.lr, narrow)
