"""Translation self-play: the policy searches for its own best translations, and learns to give them at once."""

from drivetrain.config.commands import SelfplayConfig
from drivetrain.formats.source import Source
from drivetrain.losses import Translating
from drivetrain.recipes import sft
from drivetrain.run.loop import Run
from drivetrain.run.selfplay import Selfplay
from drivetrain.run.sentences import Sentences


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
