"""Translation self-play: the policy searches for its own best translations, and learns to give them at once."""

from drivetrain.checkpoints.source import Source
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import Sentences
from drivetrain.recipes.selfplay.loss import Translating
from drivetrain.recipes.selfplay.rounds import Selfplay
from drivetrain.recipes.sft import train as sft
from drivetrain.training.run import Run


def read(config: SelfplayConfig, source: Source) -> Sentences:
    return Sentences(config, source)


def train(config: SelfplayConfig, run: Run) -> None:
    play = Selfplay(config, run)
    if play.data.cold and config.cold.trains:
        run.start_with(config.sft(), play.data.cold, sft.train)
    else:
        run.keep_start()

    policy, loss = run.policy(), Translating(config.preference, config.selfplay)
    reference = run.reference(config.reference) if config.has_fixed_reference else policy
    for examples in play.steps(policy, reference.logprobs):
        run.log(policy.forward_backward(examples, loss), policy.step())
