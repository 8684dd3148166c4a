"""Online DPO and GRPO: the policy samples replies, rewards rank them, and the policy learns from that ranking."""

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example, with_column
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.online.losses import GrpoLoss, OnlinePairwiseLoss
from drivetrain.recipes.online.rewards.groups import RolloutGroup, best_and_worst, with_advantages
from drivetrain.recipes.online.rollouts import Rounds
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run


def read(config: OnlineConfig, source: ModelSource) -> RowDataset:
    return RowDataset.read(config, RowEncoder(source.renderer, config.data, source.spec.context_length).prompt)


def train(config: OnlineConfig, run: Run) -> None:
    settings, rounds = config.preference, Rounds(config, run)
    reference = run.reference(config.reference, sampled=True) if settings.beta else None
    policy = run.policy()
    loss = GrpoLoss(settings, config.sampling.temperature) if settings.loss == "grpo" else OnlinePairwiseLoss(settings)

    def learn(groups: list[RolloutGroup]) -> list[Example]:
        if settings.loss == "grpo":
            examples = with_advantages(groups, keep_tied=bool(reference), budget=run.compute.micro_tokens)
        else:
            examples = best_and_worst(groups)
        if reference is None:
            return examples
        return with_column(examples, "reference", reference.logprobs(examples, loss.temperature))

    for examples in rounds.steps(policy, learn):
        run.log(policy.forward_backward(examples, loss), policy.step())
