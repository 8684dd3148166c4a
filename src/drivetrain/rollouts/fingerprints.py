"""Fingerprints of a run's rewards and tools, from their code and files."""

from typing import Any

from drivetrain.checkpoints.locate import folder_with
from drivetrain.checkpoints.source import ModelSource
from drivetrain.code_fingerprint import hash_parts
from drivetrain.config.rollouts import RewardConfig
from drivetrain.rollouts.rewards.classifier import FILES
from drivetrain.rollouts.tracking import TaskDataset
from drivetrain.storage import checksum
from drivetrain.training.batch_source import BatchSource


def reward_fingerprint(settings: RewardConfig) -> str:
    parts = [repr((settings.weights, settings.label)), *settings.code()]
    for folder in (folder_with(name, FILES) for name in settings.model):
        parts += map(checksum, sorted({path for pattern in FILES for path in folder.glob(pattern)}))
    return hash_parts(parts)


def fingerprints(config: Any, source: ModelSource, data: BatchSource) -> dict[str, str]:
    """`Recipe.fingerprints` for a recipe that may have a task."""
    if not isinstance(data, TaskDataset):
        return {}
    found = {"reward": reward_fingerprint(data.task.reward)}
    return found | ({"tools": hash_parts(data.task.episodes.code())} if data.task.tools else {})
