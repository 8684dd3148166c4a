"""Drivetrain trains language models. The names here are its whole public API; every submodule is internal."""

from drivetrain.api import (
    dpo,
    evaluate,
    generate,
    inspect,
    online,
    prepare,
    pretrain,
    selfplay,
    sft,
    teach,
    translate,
    trees,
    verify,
)
from drivetrain.errors import DrivetrainError, InputError, RunError
from drivetrain.results import Completion, Evaluation, Prepared, RunResult, Verification

__all__ = [
    "Completion",
    "DrivetrainError",
    "Evaluation",
    "InputError",
    "Prepared",
    "RunError",
    "RunResult",
    "Verification",
    "dpo",
    "evaluate",
    "generate",
    "inspect",
    "online",
    "prepare",
    "pretrain",
    "selfplay",
    "sft",
    "teach",
    "translate",
    "trees",
    "verify",
]
