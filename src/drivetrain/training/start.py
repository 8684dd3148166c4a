"""Takes a training recipe from its config to its result, or only as far as its first examples."""

import errno
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, count, islice

from drivetrain.activity import current
from drivetrain.checkpoints.export import check_tokenizer
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.peft import TENSORS, read_settings
from drivetrain.checkpoints.run_record import local_inputs
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.memory import memory_advice
from drivetrain.config.model import ModelConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log, quiet
from drivetrain.data.example import Example
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import Diverged, InputChanged, InputError, RetryableError, RunError, SaveAndAbort, StopRequested
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.dpo import train as dpo
from drivetrain.recipes.online import train as online
from drivetrain.recipes.pretrain import train as pretrain
from drivetrain.recipes.pretrain.dataset import PretrainDataset
from drivetrain.recipes.selfplay import train as selfplay
from drivetrain.recipes.selfplay.dataset import SelfplayDataset
from drivetrain.recipes.sft import train as sft
from drivetrain.results import RunResult
from drivetrain.storage import open_tensors
from drivetrain.training.batch_source import BatchSource, RowDataset, total_steps
from drivetrain.training.fingerprints import Fingerprints, set_aside
from drivetrain.training.folder import ADVICE, RunFolder, is_restart
from drivetrain.training.run import Run

_RECIPES = {"pretrain": pretrain, "sft": sft, "dpo": dpo, "online": online, "selfplay": selfplay}


_LASTING = errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOENT
_LOCK_SECONDS = 60  # for the ranks of a failed attempt to be gone


@dataclass(frozen=True)
class Ending:
    result: RunResult
    signal: int = 0  # the one that stopped the run


def settled(config: RecipeConfig) -> RunResult | None:
    """The result of a run that has nothing left to do, if it is still the result of these inputs."""
    folder = RunFolder(config)
    total, step = folder.record.get("total_steps", 0), max(folder.saved_steps(), default=0)
    try:
        folder.check_config()
        if not (folder.finished or (config.run.stop_at and config.run.stop_at <= step < total)):
            return None
        with quiet():
            _, data, _ = _inputs(folder, Group())
    except InputChanged:
        if config.run.on_change == "new":
            return None
        raise
    if not folder.finished:
        log.info(f"This run is already at step {step} of {total}. Raise or remove run.stop_at to go on.")
        return RunResult(folder.path, step, None)
    if total_steps(config, data) > total:
        return None
    log.info(f"This run is already finished. The model is in {folder.model}")
    return RunResult(folder.path, total, folder.model)


def train(config: RecipeConfig, mesh: Mesh) -> Ending:
    folder = RunFolder(config)
    try:
        with explain_failures(memory_advice(config)):
            try:
                source, data, fingerprints = _locked_inputs(folder, mesh)
            except InputChanged as change:
                if config.run.on_change != "new" or is_restart():
                    raise
                _check_new_start(folder)
                set_aside(folder, change, mesh)
                folder = RunFolder(config)
                source, data, fingerprints = _locked_inputs(folder, mesh)
            if (
                mesh.world.broadcast_object(folder.finished)
                and total_steps(config, data) == folder.record["total_steps"]
            ):
                if mesh.is_rank0:  # an earlier attempt failed only after its work was done
                    folder.report()
                return Ending(RunResult(folder.path, folder.record["total_steps"], folder.model))
            run = Run(folder.config, folder, source, data, mesh, fingerprints)
        number = follow(run)
    except OSError as error:
        kind = RunError if error.errno in _LASTING else RetryableError
        raise kind(f"the run in {folder.path} failed: {error}") from error
    finally:
        folder.unlock()
    return Ending(RunResult(folder.path, run.step, folder.model if run.step == run.total else None), number)


def _check_new_start(folder: RunFolder) -> None:
    """The earlier run keeps its name unless the new one can start."""
    for key, path in local_inputs(folder.config):
        if path.is_relative_to(folder.path.resolve()):
            raise InputError(f"{key} is in {folder.path}, which run.on_change would rename; choose another run.dir")
    with quiet():
        source, _ = read_inputs(folder.config, None)
        source.open()


def _locked_inputs(folder: RunFolder, mesh: Mesh) -> tuple[ModelSource, BatchSource, Fingerprints]:
    if mesh.is_rank0:
        folder.lock(_LOCK_SECONDS * bool(current.restarts))
    folder.started = mesh.world.broadcast_object(folder.started)
    folder.check_config()
    return _inputs(folder, mesh.world)


def _inputs(folder: RunFolder, world: Group) -> tuple[ModelSource, BatchSource, Fingerprints]:
    """They are compared with the folder's."""
    source, data = read_inputs(folder.config, folder.started, exported=not folder.finished)
    fingerprints = Fingerprints(folder, source, data, world)
    fingerprints.add_outside()
    if folder.finished:
        _check_model(folder, source)
    return source, data, fingerprints


def _check_model(folder: RunFolder, source: ModelSource) -> None:
    try:
        result = ModelSource(ModelConfig(source=str(folder.model)))
        result.open()
        if source.has_tokenizer and source.tokenizer.chat_template and not result.renderer.has_template:
            raise InputError("its chat template is missing")
        if folder.config.lora.rank and source.settings.init == "pretrained":
            read_settings(adapter := adapter_beside(folder.model))
            with open_tensors(adapter / TENSORS):
                pass
    except InputError as error:
        again = f"Delete {folder.model}, and the same command exports it again" if folder.saved_steps() else ADVICE
        raise InputChanged(f"the model of the finished run in {folder.path} has changed: {error}. {again}") from None


def follow(run: Run) -> int:
    """Returns the signal that stopped it, if any did."""
    try:
        with explain_failures(memory_advice(run.config, run.compute.micro_tokens, run.compute.recompute)):
            _RECIPES[run.config.recipe].train(run.config, run)
    except StopRequested as stop:
        why = f"was interrupted by {signal.Signals(stop.signal).name}" if stop.signal else "has reached run.time_limit"
        run.incidents.record("stopped", current.step, f"The run {why}")
        log.info(f"The run {why}. {run.salvage()}.")
        return stop.signal
    except RetryableError as error:
        raise error.saying(f"step {error.step}: {error}") from None
    except SaveAndAbort as error:
        try:
            saved = run.salvage(prune=not isinstance(error, Diverged))
        except RunError as second:
            saved = f"Also, {second}"
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(f"step {current.step}: {error}. {saved}") from error.__cause__
    finally:
        run.settle()
    return 0


def first_examples(config: RecipeConfig, number: int) -> tuple[ModelSource, Iterator[Example]]:
    """In training order. Rows come from the first epoch only. No weights are needed."""
    source, data = read_inputs(config, None)
    if isinstance(data, PretrainDataset):
        return source, islice(data, number)
    if isinstance(data, SelfplayDataset) and data.cold and data.config.cold.trains:
        data = data.cold
    return source, islice(chain.from_iterable(map(data.batch, count(1))), min(number, data.epoch_size))


def read_inputs(config: RecipeConfig, now: datetime | None, exported: bool = False) -> tuple[ModelSource, BatchSource]:
    """For a model that will be `exported`, it first makes sure that the export's tokenizer will give these ids."""
    source = ModelSource(config.model, config.train.seed, now)
    if exported and source.has_tokenizer:
        check_tokenizer(source)
    data = _RECIPES[config.recipe].read(config, source)
    if source.has_tokenizer and source.renderer.has_turns and (end := source.renderer.end_of_turn) is not None:
        source.end_with(end)
        source.add_stop_tokens(source.renderer.endings)
    if exported and isinstance(data, RowDataset | PretrainDataset):
        source.trained_up_to(data.longest if isinstance(data, RowDataset) else data.settings.max_length)
    if config.lora.rank:
        source.train_tokens(source.untrained_tokens())
    return source, data
