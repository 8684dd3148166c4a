"""The model that a run goes on from after its cold start."""

from datetime import datetime
from pathlib import Path

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.recipe import RecipeConfig


def cold_source(config: RecipeConfig, before: ModelSource, exported: Path, started: datetime) -> ModelSource:
    """The cold start's export, in the place of the source that it began with."""
    source = ModelSource(config.model.exported_to(exported), before.seed, started, before.vision)
    source.train_through(config.train.qat)
    if before.end_token is not None:
        source.end_with(before.end_token)
    return source
