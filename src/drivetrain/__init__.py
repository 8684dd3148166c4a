"""Drivetrain trains language models. The names here are its whole public API; every submodule is internal."""

from drivetrain.api import dpo, generate, inspect, sft
from drivetrain.errors import DrivetrainError, InputError, RunError
from drivetrain.results import Completion, RunResult

__all__ = ["Completion", "DrivetrainError", "InputError", "RunError", "RunResult", "dpo", "generate", "inspect", "sft"]
