"""A fingerprint of a run's rewards, from their code and files."""

from drivetrain.checkpoints.locate import folder_with
from drivetrain.checkpoints.source import ModelSource
from drivetrain.code_fingerprint import hash_parts
from drivetrain.recipes.online.config import OnlineConfig, RewardConfig
from drivetrain.recipes.online.rewards.classifier import FILES
from drivetrain.storage import checksum
from drivetrain.training.batch_source import BatchSource


def reward_fingerprint(settings: RewardConfig) -> str:
    parts = [repr((settings.weights, settings.label)), *settings.code()]
    for folder in (folder_with(name, FILES) for name in settings.model):
        parts += map(checksum, sorted({path for pattern in FILES for path in folder.glob(pattern)}))
    return hash_parts(parts)


def fingerprints(config: OnlineConfig, source: ModelSource, data: BatchSource) -> dict[str, str]:
    """`Recipe.fingerprints` for `online`."""
    return {"reward": reward_fingerprint(config.reward)}
