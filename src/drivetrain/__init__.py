"""Drivetrain trains language models. The names here are its whole public API; every submodule is internal."""

from drivetrain.api import dpo, generate, inspect, online, sft, verify
from drivetrain.errors import DrivetrainError, InputError, RunError
from drivetrain.results import Completion, RunResult, Verification

__all__ = [
    "Completion",
    "DrivetrainError",
    "InputError",
    "RunError",
    "RunResult",
    "Verification",
    "dpo",
    "generate",
    "inspect",
    "online",
    "sft",
    "verify",
]
