"""Direct preference optimisation on fixed pairs, and its relatives without a reference."""

from collections.abc import Sequence
from functools import partial

from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example
from drivetrain.engine.losses import PairwiseLoss
from drivetrain.engine.scoring import with_reference
from drivetrain.planning.workload import Workload, on_pairs, on_pairs_with_reference
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.recipes.dpo.losses import ReferenceFreeLoss, with_prompt_targets
from drivetrain.rollouts.tracking import read_with_eval_prompts, with_tracked_reward
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run


def read(config: DpoConfig, source: ModelSource) -> RowDataset:
    encoder = RowEncoder(source.renderer, config.data, source.spec.context_length)
    converter = encoder.converter(encoder.pair, "pair")
    if config.preference.loss == "orpo":
        converter = encoder.converter(lambda row, remarks: with_prompt_targets(encoder.pair(row, remarks)), "orpo")
    elif config.preference.loss == "sppo":
        converter = encoder.converter(encoder.rated_pair, "rated pair")
    return read_with_eval_prompts(config, source, converter)


def train(config: DpoConfig, run: Run) -> None:
    settings = config.preference
    log.info(f"The loss is {settings.loss}, with beta {settings.beta:g}")
    reference, policy = run.reference() if settings.has_reference else None, run.policy()
    loss = PairwiseLoss(settings) if reference else ReferenceFreeLoss(settings)

    def with_ref_logprobs(pairs: Sequence[Example]) -> Sequence[Example]:
        return with_reference(pairs, reference, policy) if reference else pairs

    evaluate = partial(policy.evaluate, loss=loss, prepare=with_ref_logprobs)
    for pairs in run.steps(with_tracked_reward(config, run, evaluate), train_loss=evaluate):
        run.update(with_ref_logprobs(pairs), loss)


def workload(config: DpoConfig, work: Workload, sample: list[Example]) -> Workload:
    """A step on pairs, with any reference's pass."""
    return (on_pairs_with_reference if config.preference.has_reference else on_pairs)(config, work, sample)
