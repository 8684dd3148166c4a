"""The config of `sft`."""

from drivetrain.config.recipe import RewardEvalRecipeConfig, SupervisedRecipeConfig


class SftConfig(SupervisedRecipeConfig, RewardEvalRecipeConfig):
    """The config of `sft`."""

    recipe = "sft"
