"""Supervised fine-tuning."""

from functools import partial

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.objective import MoeLossConfig, MtpConfig
from drivetrain.config.recipe import SupervisedRecipeConfig
from drivetrain.data.dataset import RowEncoder
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.errors import InputError
from drivetrain.recipes.distill import teacher
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.rollouts import fingerprints as task
from drivetrain.rollouts.tracking import read_with_eval_prompts, with_tracked_reward
from drivetrain.training.batch_source import BatchSource, RowDataset
from drivetrain.training.run import Run


def read(config: SftConfig, source: ModelSource) -> RowDataset:
    encoder = RowEncoder(source.renderer, config.data, source.spec.context_length)
    return read_with_eval_prompts(config, source, encoder.converter(encoder.supervised, "supervised"))


def train(config: SftConfig, run: Run) -> None:
    loss, with_teacher = objective(config, run.source), teacher.teacher_columns(config.distill, run)
    evaluate = partial(run.policy().evaluate, loss=CrossEntropyLoss())
    for examples in run.steps(with_tracked_reward(config, run, evaluate), train_loss=evaluate):
        run.update(with_teacher(examples), loss)


def fingerprints(config: SftConfig, source: ModelSource, data: BatchSource) -> dict[str, str]:
    """Those of any teacher and any tracked reward."""
    return teacher.fingerprints(config, source, data) | task.fingerprints(config, source, data)


def objective(
    config: SupervisedRecipeConfig, source: ModelSource, mtp: MtpConfig | None = None, balance_experts: bool = False
) -> CrossEntropyLoss:
    """The loss with the config's added terms. The experts' load is reported if they have a loss.

    With `balance_experts` it always is, and any expert bias is updated.
    """
    has_experts, settings = source.spec.moe is not None, config.moe
    if config.moe != MoeLossConfig() and source.spec.transformers:
        raise InputError(f"the moe settings work only with our decoder, and here {source.spec.transformers.reason}")
    if config.moe != MoeLossConfig() and not has_experts:
        raise InputError(f"the moe settings have no effect: {source.name} has no experts")
    has_bias = bool(source.spec.moe and source.spec.moe.sigmoid)
    if settings.bias_rate and not has_bias:
        raise InputError(f"moe.bias_rate has no effect: the routers of {source.name} have no expert bias")
    if settings.bias_rate and config.lora.rank:
        raise InputError("moe.bias_rate does not work with LoRA, as an adapter has no place for expert biases")
    if balance_experts and has_bias and settings.bias_rate is None and not config.lora.rank:
        settings = settings.model_copy(update={"bias_rate": 1e-3})
    moe = settings if has_experts and (balance_experts or config.moe != MoeLossConfig()) else None
    return CrossEntropyLoss(moe, config.distill.alpha * config.distill.wanted, mtp)
