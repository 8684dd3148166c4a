"""Pretraining: predicting the next token of a corpus, from scratch or onward."""

from functools import partial

from drivetrain.config.commands import PretrainConfig
from drivetrain.formats.source import Source
from drivetrain.losses import Likelihood
from drivetrain.recipes.sft import objective
from drivetrain.run.figures import Perplexities, Speed
from drivetrain.run.loop import Run
from drivetrain.run.tokens import Tokens


def read(config: PretrainConfig, source: Source) -> Tokens:
    source.predict_ahead(config.mtp.depth)
    return Tokens(config, source)


def train(config: PretrainConfig, run: Run) -> None:
    loss, taught = objective(config, run.source, config.mtp, watched=True), run.teacher(config.distill)
    policy = run.policy()
    run.rates = Speed(policy, config.run.peak_tflops)
    for samples in run.steps(policy, Perplexities(policy), partial(policy.evaluate, loss=Likelihood())):
        run.log(policy.forward_backward(taught(samples), loss), policy.step())
