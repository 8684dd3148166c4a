"""Drivetrain trains language models. The names here are its whole public API; every submodule is internal."""

from drivetrain.api import (
    convert,
    dpo,
    evaluate,
    generate,
    inspect,
    migrate,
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
from drivetrain.results import Completion, Evaluation, Migration, Prepared, RunResult, Setting, Verification

__all__ = [
    "Completion",
    "DrivetrainError",
    "Evaluation",
    "InputError",
    "Migration",
    "Prepared",
    "RunError",
    "RunResult",
    "Setting",
    "Verification",
    "convert",
    "dpo",
    "evaluate",
    "generate",
    "inspect",
    "migrate",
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
