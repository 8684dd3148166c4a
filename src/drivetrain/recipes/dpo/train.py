"""Direct preference optimisation on fixed pairs."""

from dataclasses import replace

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example, with_column
from drivetrain.engine.losses import PairwiseLoss
from drivetrain.engine.step_result import Metrics
from drivetrain.planning.workload import Workload, with_reference
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run


def read(config: DpoConfig, source: ModelSource) -> RowDataset:
    reader = RowEncoder(source.renderer, config.data, source.spec.context_length)
    return RowDataset.read(config, reader.rated_pair if config.preference.loss == "sppo" else reader.pair)


def train(config: DpoConfig, run: Run) -> None:
    reference, policy, loss = run.reference(), run.policy(), PairwiseLoss(config.preference)

    def scored(pairs: list[Example]) -> list[Example]:
        return with_column(pairs, "reference", reference.logprobs(pairs))

    def evaluate(pairs: list[Example]) -> Metrics:
        return policy.evaluate(scored(pairs), loss)

    for pairs in run.steps(evaluate, train_loss=evaluate):
        run.update(scored(pairs), loss)


def workload(config: ReferenceRecipeConfig, work: Workload, sample: list[Example]) -> Workload:
    """A step on pairs, with the reference's pass."""
    if not sample:
        length = config.data.max_length
        work = replace(work, examples=replace(work.examples, size=2 * length, longest=2 * length))
    return with_reference(config, work)
