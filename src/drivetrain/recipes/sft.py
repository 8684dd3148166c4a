"""Supervised fine-tuning."""

from drivetrain.config.commands import SftConfig
from drivetrain.data.dataset import Reader
from drivetrain.formats.source import Source
from drivetrain.losses import Likelihood
from drivetrain.run.feed import Rows
from drivetrain.run.loop import Run


def read(config: SftConfig, source: Source) -> Rows:
    return Rows.read(config, Reader(source.renderer, config.data).supervised)


def train(config: SftConfig, run: Run) -> None:
    policy, loss = run.policy(), Likelihood()
    for examples in run.steps(policy, lambda examples: policy.evaluate(examples, loss)):
        run.log(policy.forward_backward(examples, loss), policy.step())
