"""The config of `sft`."""

from drivetrain.config.recipe import LikelihoodConfig


class SftConfig(LikelihoodConfig):
    """The config of `sft`."""

    recipe = "sft"
