"""Supervised fine-tuning."""

from drivetrain.config.commands import SftConfig
from drivetrain.data.dataset import Convert, Reader
from drivetrain.losses import Likelihood
from drivetrain.run.loop import Run


def rows(config: SftConfig, reader: Reader) -> Convert:
    return reader.supervised


def train(config: SftConfig, run: Run) -> None:
    policy, loss = run.policy(), Likelihood()
    for examples in run.steps(policy, lambda examples: policy.evaluate(examples, loss)):
        run.log(policy.forward_backward(examples, loss), policy.step())
