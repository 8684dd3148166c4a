"""Direct preference optimisation on fixed pairs."""

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example, with_column
from drivetrain.engine.engine import Metrics
from drivetrain.engine.losses import PairwiseLoss
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run


def read(config: DpoConfig, source: ModelSource) -> RowDataset:
    reader = RowEncoder(source.renderer, config.data, source.spec.context_length)
    return RowDataset.read(config, reader.rated_pair if config.preference.loss == "sppo" else reader.pair)


def train(config: DpoConfig, run: Run) -> None:
    reference = run.reference(config.reference)
    policy, loss = run.policy(), PairwiseLoss(config.preference)

    def scored(pairs: list[Example]) -> list[Example]:
        return with_column(pairs, "reference", reference.logprobs(pairs))

    def score(pairs: list[Example]) -> Metrics:
        return policy.evaluate(scored(pairs), loss)

    for pairs in run.steps(policy, score, score):
        run.log(policy.forward_backward(scored(pairs), loss), policy.step())
