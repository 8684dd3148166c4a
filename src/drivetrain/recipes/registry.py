"""The recipes that ship with Drivetrain."""

from drivetrain.config.recipe import RecipeConfig
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.sft.config import SftConfig

RECIPES: dict[str, type[RecipeConfig]] = {
    config.recipe: config for config in (SftConfig, DpoConfig, OnlineConfig, SelfplayConfig, PretrainConfig)
}
