"""Pretraining: predicting the next token of a corpus, from scratch or onward."""

from dataclasses import replace
from functools import partial

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.example import Example
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.planning.workload import Workload
from drivetrain.recipes.distill.teacher import teacher_columns
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.pretrain.dataset import PretrainDataset
from drivetrain.recipes.pretrain.metrics import PerplexityEvaluator, Throughput
from drivetrain.recipes.sft.train import objective
from drivetrain.training.run import Run


def read(config: PretrainConfig, source: ModelSource) -> PretrainDataset:
    source.add_mtp_layers(config.mtp.depth)
    return PretrainDataset(config, source)


def train(config: PretrainConfig, run: Run) -> None:
    loss = objective(config, run.source, config.mtp, balance_experts=True)
    with_teacher = teacher_columns(config.distill, run)
    policy = run.policy()
    run.throughput = Throughput(policy, config.run.peak_tflops)
    for samples in run.steps(PerplexityEvaluator(policy), train_loss=partial(policy.evaluate, loss=CrossEntropyLoss())):
        run.update(with_teacher(samples), loss)


def workload(config: PretrainConfig, work: Workload, sample: list[Example]) -> Workload:
    return replace(work, spec=replace(work.spec, mtp_depth=config.mtp.depth))
