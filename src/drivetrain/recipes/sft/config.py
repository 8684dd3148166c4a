"""The config of `sft`."""

from drivetrain.config.recipe import SupervisedRecipeConfig


class SftConfig(SupervisedRecipeConfig):
    """The config of `sft`."""

    recipe = "sft"
