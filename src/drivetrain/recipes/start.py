"""Takes a training recipe from its config to its result, or only as far as its first examples."""

import os
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, count, islice

from drivetrain.config.sections import TrainingConfig
from drivetrain.console import log
from drivetrain.data.dataset import Dataset, Reader, load_dataset
from drivetrain.data.example import Example
from drivetrain.data.render import Renderer
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import InputError, RunError
from drivetrain.formats.source import Source
from drivetrain.recipes import dpo, sft
from drivetrain.results import RunResult
from drivetrain.run.folder import RunFolder
from drivetrain.run.loop import Run, training_order

_RECIPES = {"sft": sft, "dpo": dpo}


def train(config: TrainingConfig) -> RunResult:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("this release runs in one process, but WORLD_SIZE says that there are several")
    folder = RunFolder(config)
    total, step = folder.record.get("total_steps", 0), max(folder.saved_steps(), default=0)
    if folder.finished:
        log.info(f"This run is already finished. The model is in {folder.model}")
        return RunResult(folder.path, total, folder.model)
    if config.run.stop_at and config.run.stop_at <= step < total:
        log.info(f"This run is already at step {step} of {total}. Raise or remove run.stop_at to go on.")
        return RunResult(folder.path, step, None)
    try:
        folder.lock()
        run = Run(config, folder, *_read(config, folder.started))
        with explain_failures("lower train.micro_tokens or data.max_length, or set train.recompute"):
            _RECIPES[config.recipe].train(config, run)
    except OSError as error:
        raise RunError(f"the run in {folder.path} failed: {error}") from error
    finally:
        folder.unlock()
    return RunResult(folder.path, run.step, folder.model if folder.finished else None)


def first_examples(config: TrainingConfig, number: int) -> tuple[Renderer, Iterator[Example]]:
    """In training order, and from the first epoch only. No weights are needed."""
    source, data = _read(config, None)
    order = training_order(config, data)
    return source.renderer, islice(chain.from_iterable(map(order.batch, count(1))), min(number, sum(order.counts)))


def _read(config: TrainingConfig, now: datetime | None) -> tuple[Source, Dataset]:
    source = Source(config.model, config.train.seed, now)
    convert = _RECIPES[config.recipe].rows(config, Reader(source.renderer, config.data))
    return source, load_dataset(config.data, convert, config.train.seed)
