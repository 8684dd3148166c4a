"""Pretraining: predicting the next token of a corpus, from scratch or onward."""

from functools import partial

from drivetrain.checkpoints.source import Source
from drivetrain.engine.losses import Likelihood
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.pretrain.dataset import Tokens
from drivetrain.recipes.pretrain.metrics import Perplexities, Speed
from drivetrain.recipes.sft.train import objective
from drivetrain.training.run import Run


def read(config: PretrainConfig, source: Source) -> Tokens:
    source.predict_ahead(config.mtp.depth)
    return Tokens(config, source)


def train(config: PretrainConfig, run: Run) -> None:
    loss, taught = objective(config, run.source, config.mtp, watched=True), run.teacher(config.distill)
    policy = run.policy()
    run.rates = Speed(policy, config.run.peak_tflops)
    for samples in run.steps(policy, Perplexities(policy), partial(policy.evaluate, loss=Likelihood())):
        run.log(policy.forward_backward(taught(samples), loss), policy.step())
