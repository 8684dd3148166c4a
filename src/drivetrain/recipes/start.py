"""Takes a training recipe from its config to its result, or only as far as its first examples."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain, count, islice

from drivetrain.config.commands import TrainingConfig
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import Halt, InputError, RunError
from drivetrain.formats.source import Source
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes import dpo, online, pretrain, selfplay, sft
from drivetrain.results import RunResult
from drivetrain.run.feed import Feed
from drivetrain.run.folder import RunFolder
from drivetrain.run.loop import Run
from drivetrain.run.sentences import Sentences
from drivetrain.run.tokens import Tokens

_RECIPES = {"pretrain": pretrain, "sft": sft, "dpo": dpo, "online": online, "selfplay": selfplay}


def settled(config: TrainingConfig) -> RunResult | None:
    """The result of a run that has nothing left to do."""
    folder = RunFolder(config)
    total, step = folder.record.get("total_steps", 0), max(folder.saved_steps(), default=0)
    if folder.finished:
        log.info(f"This run is already finished. The model is in {folder.model}")
        return RunResult(folder.path, total, folder.model)
    if config.run.stop_at and config.run.stop_at <= step < total:
        log.info(f"This run is already at step {step} of {total}. Raise or remove run.stop_at to go on.")
        return RunResult(folder.path, step, None)
    return None


def train(config: TrainingConfig, mesh: Mesh) -> RunResult:
    folder = RunFolder(config)
    try:
        if mesh.leads:
            folder.lock()
        folder.started = mesh.world.agree(folder.started)
        run = follow(Run(config, folder, *read_inputs(config, folder.started), mesh))
    except OSError as error:
        raise RunError(f"the run in {folder.path} failed: {error}") from error
    finally:
        folder.unlock()
    return RunResult(folder.path, run.step, folder.model if run.step == run.total else None)


def follow(run: Run) -> Run:
    with explain_failures("lower train.micro_tokens or data.max_length, set train.recompute, or add parallel.workers"):
        try:
            _RECIPES[run.config.recipe].train(run.config, run)
        except Halt as error:
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(f"step {run.step}: {error}. {run.salvage()}") from error.__cause__
    return run


def first_examples(config: TrainingConfig, number: int) -> tuple[Source, Iterator[Example]]:
    """In training order. Rows come from the first epoch only. No weights are needed."""
    source, data = read_inputs(config, None)
    if isinstance(data, Tokens):
        return source, islice(data, number)
    if isinstance(data, Sentences) and data.cold and data.config.cold.trains:
        data = data.cold
    return source, islice(chain.from_iterable(map(data.batch, count(1))), min(number, data.epoch_size))


def read_inputs(config: TrainingConfig, now: datetime | None) -> tuple[Source, Feed]:
    source = Source(config.model, config.train.seed, now)
    return source, _RECIPES[config.recipe].read(config, source)
