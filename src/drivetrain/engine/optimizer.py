"""Fused AdamW, and Muon if asked for. Clipping and the guard against non-finite gradients stay on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from drivetrain.config.lora import TOKEN_RATE_FACTOR
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.muon import Muon
from drivetrain.engine.schedule import LrSchedule
from drivetrain.model.lora import TOKEN_ROWS
from drivetrain.model.names import VISION
from drivetrain.model.roles import Role


class Optimizer:
    """The optimizer's state and step, for this rank's master weights."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        roles: Mapping[str, Role],
        schedule: LrSchedule,
        muon: Muon | None = None,
        vision_lr: float | None = None,
    ) -> None:
        self.roles, self.schedule, self.muon, self.vision_lr = roles, schedule, muon, vision_lr
        self.settings: OptimConfig = schedule.settings
        self.steps = schedule.start_step
        self.skipped = schedule.start_step  # steps that count for the schedule and not for Adam, as it made no update
        self.inherited = 0  # the updates that another trainer made with these moments
        self._adam = [name for name in weights if not (muon and name in muon.names)]
        self.moments = {"exp_avg": {name: torch.zeros_like(weight) for name, weight in weights.items()}}
        self.moments["exp_avg_sq"] = {name: torch.zeros_like(weights[name]) for name in self._adam}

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
            adamw(
                params=[weights[name] for name in names],
                grads=[gradients[name] for name in names],
                exp_avgs=[self.moments["exp_avg"][name] for name in names],
                exp_avg_sqs=[self.moments["exp_avg_sq"][name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=list(norm.new_full([len(names)], self.inherited + self.steps - self.skipped).unbind()),
                fused=True,
                grad_scale=divisor,
                found_inf=(~finite).float(),
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=rate,
                weight_decay=settings.weight_decay if decayed else 0,
                eps=settings.eps,
                maximize=False,
            )
        self.steps += 1
        return lr

    def skip(self) -> float:
        """Advances the schedule by a step that makes no update, and returns its learning rate."""
        self.steps, self.skipped = self.steps + 1, self.skipped + 1
        return self.schedule(self.steps)
