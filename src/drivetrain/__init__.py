"""Drivetrain trains language models. The names here are its whole public API; every submodule is internal."""

from drivetrain.api import dpo, evaluate, generate, inspect, online, selfplay, sft, translate, trees, verify
from drivetrain.errors import DrivetrainError, InputError, RunError
from drivetrain.results import Completion, Evaluation, RunResult, Verification

__all__ = [
    "Completion",
    "DrivetrainError",
    "Evaluation",
    "InputError",
    "RunError",
    "RunResult",
    "Verification",
    "dpo",
    "evaluate",
    "generate",
    "inspect",
    "online",
    "selfplay",
    "sft",
    "translate",
    "trees",
    "verify",
]
