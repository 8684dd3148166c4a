"""Evaluation on the held-out sets during a run, and the choice of its best model."""

import math
from collections.abc import Callable
from typing import Any

from drivetrain.activity import phase
from drivetrain.config.run import RunConfig
from drivetrain.console import log
from drivetrain.engine.engine import Engine
from drivetrain.engine.step_result import Metrics, read_values
from drivetrain.errors import InputError
from drivetrain.storage import discard
from drivetrain.training.folder import RunFolder
from drivetrain.training.monitoring.metrics import MetricsLog, finite, validation_score
from drivetrain.training.monitoring.progress import summary

Evaluate = Callable[[Any], Metrics]
"""A function that scores the policy on the data's `valid` or `test`."""

_CHOICES = 10  # evaluations for `keep_best` and `patience`, where no period is given


def evaluation_period(settings: RunConfig, total: int, evaluates_rounds: bool) -> int:
    """The steps between evaluations, or 0."""
    compares = settings.keep_best or settings.patience
    return settings.eval_every or (math.ceil(total / _CHOICES) if compares and not evaluates_rounds else 0)


@phase("evaluation")
def evaluation_line(
    policy: Engine, evaluate: Evaluate, examples: Any, split: str, step: int, metrics: MetricsLog, folder: RunFolder
) -> Metrics:
    """The line for `metrics.jsonl`. If the policy is the best so far and that is wanted, it is exported first."""
    values, settings = finite(read_values(evaluate(examples)), f" on the {split} data"), folder.config.run
    log.info(f"step {step}, {split}: {summary(values)}")
    line = {"step": step, "split": split, "eval": values}
    if (settings.keep_best or settings.patience) and not values.keys() & {"loss", "reward", "chrf", "round_trip"}:
        raise InputError("run.keep_best and run.patience go by the evaluation's loss or reward, and it has neither")
    is_best = split == "valid" and settings.keep_best and validation_score(values) < metrics.best_score()
    if settings.keep_best and policy.mesh.world.broadcast_object(is_best):
        if policy.mesh.is_rank0 and not settings.export_merged:
            discard(folder.best)  # an earlier start may have merged a model that is no longer the best
        policy.export(folder.best, folder.export_settings(step))
        line["best"] = True
    return line
