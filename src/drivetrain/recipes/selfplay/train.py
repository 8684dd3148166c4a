"""Translation self-play: the policy searches for its own best translations, and learns to give them at once."""

from drivetrain.checkpoints.source import ModelSource
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset
from drivetrain.recipes.selfplay.loss import SelfplayLoss
from drivetrain.recipes.selfplay.rounds import SelfplayRounds
from drivetrain.recipes.sft import train as sft
from drivetrain.training.run import Run


def read(config: SelfplayConfig, source: ModelSource) -> SelfplayDataset:
    return SelfplayDataset(config, source)


def train(config: SelfplayConfig, run: Run) -> None:
    play = SelfplayRounds(config, run)
    if play.data.cold and config.cold.trains:
        run.start_with(config.sft(), play.data.cold, sft.train)
    else:
        run.keep_start()

    policy, loss = run.policy(), SelfplayLoss(config.preference, config.selfplay)
    reference = run.reference(config.reference) if config.has_fixed_reference else policy
    for examples in play.steps(policy, reference.logprobs):
        run.log(policy.forward_backward(examples, loss), policy.step())
