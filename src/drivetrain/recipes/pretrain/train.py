"""Pretraining: predicting the next token of a corpus, from scratch or onward."""

from functools import partial

from drivetrain.checkpoints.source import ModelSource
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.pretrain.dataset import PretrainDataset
from drivetrain.recipes.pretrain.metrics import PerplexityEvaluator, Throughput
from drivetrain.recipes.sft.train import objective
from drivetrain.training.run import Run


def read(config: PretrainConfig, source: ModelSource) -> PretrainDataset:
    source.add_mtp_layers(config.mtp.depth)
    return PretrainDataset(config, source)


def train(config: PretrainConfig, run: Run) -> None:
    loss, taught = objective(config, run.source, config.mtp, watched=True), run.teacher(config.distill)
    policy = run.policy()
    run.rates = Throughput(policy, config.run.peak_tflops)
    for samples in run.steps(policy, PerplexityEvaluator(policy), partial(policy.evaluate, loss=CrossEntropyLoss())):
        run.log(policy.forward_backward(taught(samples), loss), policy.step())
