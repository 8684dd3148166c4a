"""Where pretraining goes on from a Megatron run."""

from operator import attrgetter

from drivetrain.checkpoints.megatron.optimizer import MegatronOptimizer, has_optimizer
from drivetrain.checkpoints.megatron.weights import MegatronWeights
from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log, plural
from drivetrain.errors import InputError
from drivetrain.recipes.pretrain.batch_schedule import BatchSchedule
from drivetrain.recipes.pretrain.config import PretrainConfig


def steps_done(config: PretrainConfig, source: ModelSource, batches: BatchSchedule) -> int:
    """The steps that a Megatron checkpoint's consumed samples count as.

    Megatron's schedule counts samples, so with another batch size this is still its place there.
    """
    if not config.train.resume_source:
        return 0
    if not (source.megatron and config.model.init == "pretrained"):
        raise InputError(
            f"train.resume_source needs the weights of a Megatron checkpoint, and {source.name} gives none"
        )
    args = source.megatron.args
    for key, theirs in {"train.seed": args.seed, "data.max_length": args.seq_length}.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set and theirs not in (None, attrgetter(key)(config)):
            raise InputError(
                f"Megatron's samples go on in their order only with {key} = {theirs}; set it to that, or to another"
            )
    consumed = args.consumed_train_samples
    if consumed >= batches.of(batches.steps).stop:
        raise InputError(
            f"{source.name} has consumed {plural(consumed, 'sample')}, and this whole run has {batches.samples:,}; "
            "train.steps and train.samples count from Megatron's first step"
        )
    if (steps := batches.steps_over(consumed)) is None:
        raise InputError(
            f"{source.name} has consumed {plural(consumed, 'sample')}, which is no whole number of this run's batches; "
            "set train.batch_size and train.ramp as they were"
        )
    return steps


def optimizer_state(config: PretrainConfig, source: ModelSource) -> MegatronOptimizer | None:
    """The state that the run takes over, if there is one that applies to it."""
    if not config.train.resume_source or _why_anew(config, source):
        return None
    assert source.megatron and isinstance(source.weights, MegatronWeights)
    return MegatronOptimizer(source.megatron, source.weights)


def _why_anew(config: PretrainConfig, source: ModelSource) -> str | None:
    """Why the optimizer does not go on from Megatron's, if it does not."""
    assert source.megatron
    if not config.train.resume_optimizer:
        return "train.resume_optimizer is off"
    if config.lora.rank or source.adapters or config.optim.name != "adamw":
        return "Adam's are of no use to adapters or to Muon"
    return None if has_optimizer(source.megatron) else "the checkpoint has none"


def announce_resume(config: PretrainConfig, source: ModelSource, batches: BatchSchedule, done: int) -> None:
    """Says where the run goes on, and warns of settings that differ from Megatron's."""
    assert source.megatron
    args, why = source.megatron.args, _why_anew(config, source)
    moments = (
        f"The optimizer's moments start anew: {why}." if why else "Adam goes on from its moments and master weights."
    )
    log.info(
        f"Megatron's {plural(args.consumed_train_samples, 'sample')} count as {plural(done, 'step')}, for the data and "
        f"the schedule. {moments}"
    )
    again = "so the samples come in another order, and some that it has seen will come again"
    for key, ours, theirs, effect in (
        ("train.seed", config.train.seed, args.seed, again),
        ("data.max_length", config.data.max_length, args.seq_length, again),
        ("the number of samples", batches.samples, args.planned_samples, "which can change their order"),
        ("optim.lr", config.optim.lr, args.lr, "so the schedule is another"),
    ):
        if theirs is not None and ours != theirs:
            log.warning(f"{key} is {ours}, and Megatron's was {theirs}, {effect}")
