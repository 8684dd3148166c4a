"""Supervised fine-tuning."""

from functools import partial

from drivetrain.checkpoints.source import Source
from drivetrain.config.objective import Moe, Mtp
from drivetrain.config.recipe import LikelihoodConfig
from drivetrain.data.dataset import Reader
from drivetrain.engine.losses import Likelihood
from drivetrain.errors import InputError
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training.batch_source import Rows
from drivetrain.training.run import Run


def read(config: SftConfig, source: Source) -> Rows:
    return Rows.read(config, Reader(source.renderer, config.data, source.shape.context_length).supervised)


def train(config: SftConfig, run: Run) -> None:
    loss, taught = objective(config, run.source), run.teacher(config.distill)
    policy = run.policy()
    score = partial(policy.evaluate, loss=Likelihood())
    for examples in run.steps(policy, score, score):
        run.log(policy.forward_backward(taught(examples), loss), policy.step())


def objective(config: LikelihoodConfig, source: Source, mtp: Mtp | None = None, watched: bool = False) -> Likelihood:
    """The experts' load is reported if they are `watched`, or have a loss."""
    has_experts = bool(source.shape.mixture and source.shape.mixture.layers)
    if config.moe != Moe() and not has_experts:
        raise InputError(f"the moe settings have no effect: {source.name} has no experts")
    moe = config.moe if has_experts and (watched or config.moe != Moe()) else None
    return Likelihood(moe, config.distill.alpha * config.distill.wanted, mtp)
