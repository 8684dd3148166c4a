"""A recipe's step, as the estimates see it."""

from drivetrain.checkpoints.architecture import source_spec
from drivetrain.config.model import ModelConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.data.example import Example
from drivetrain.model.spec import ModelSpec
from drivetrain.planning.workload import Workload, plain_workload
from drivetrain.training.recipe import Recipe


def workload_of(recipe: Recipe, config: RecipeConfig, spec: ModelSpec, sample: list[Example]) -> Workload:
    """The workload of the policy, and of the costliest frozen model beside it."""
    others = [source_spec(ModelConfig(source=name)) for name in config.frozen_sources]
    frozen = max(others, key=lambda other: other.forward_macs(1, 1), default=None)
    work = plain_workload(config, spec, frozen, sample)
    return recipe.workload(config, work, sample) if recipe.workload else work
