"""The config of `sft`."""

from drivetrain.config.recipe import ScoredRecipeConfig, SupervisedRecipeConfig


class SftConfig(SupervisedRecipeConfig, ScoredRecipeConfig):
    """The config of `sft`."""

    recipe = "sft"
