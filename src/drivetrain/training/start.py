"""Takes a training recipe from its config to its result, or only as far as its first examples."""

import errno
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from drivetrain.activity import current
from drivetrain.checkpoints.export import check_tokenizer
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.peft.names import ADAPTER_TENSORS
from drivetrain.checkpoints.peft.reading import read_settings
from drivetrain.checkpoints.run_record import local_inputs
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.untrained_tokens import untrained_tokens
from drivetrain.config.lora import LoraConfig
from drivetrain.config.memory import memory_advice
from drivetrain.config.model import StoredModelConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log, quiet
from drivetrain.data.example import Example
from drivetrain.data.ranks import ALONE, Ranks, reading_together
from drivetrain.data.readers import hub
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import Diverged, InputChanged, InputError, RetryableError, RunError, SaveAndAbort, StopRequested
from drivetrain.parallel.dims import POLICY
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.roles import dismiss, serve
from drivetrain.results import RunResult
from drivetrain.storage import open_tensors
from drivetrain.training.batch_source import BatchSource, total_steps
from drivetrain.training.fingerprints import Fingerprints, set_aside
from drivetrain.training.folder import ADVICE, RunFolder, is_restart
from drivetrain.training.mirror.sync import flush_mirror, restore_from_mirror
from drivetrain.training.recipe import Recipe
from drivetrain.training.roles import RoleRun
from drivetrain.training.run import Callback, Run

Result = TypeVar("Result")

_LASTING = errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOENT
_LOCK_SECONDS = 60  # for the ranks of a failed attempt to be gone


@dataclass(frozen=True)
class Ending:
    """How a rank's `train` has ended."""

    step: int
    signal: int = 0  # the one that stopped the run


def finished_result(recipe: Recipe, config: RecipeConfig) -> RunResult | None:
    """The result of a run that has nothing left to do, if it is still the result of these inputs."""
    if config.run.mirror:  # either may be ahead of the other, and the ranks see to that
        return None
    folder = RunFolder(config)
    total, step = folder.record.get("total_steps", 0), max(folder.saved_steps(), default=0)
    try:
        folder.check_config()
        if not (folder.finished or (config.run.stop_at and config.run.stop_at <= step < total)):
            return None
        with quiet():
            _, data, _ = _inputs(recipe, folder, Group(), exported=not folder.finished)
    except InputChanged:
        if config.run.on_change == "new":
            return None
        raise
    if not folder.finished:
        log.info(f"This run is already at step {step} of {total}. Raise or remove run.stop_at to go on.")
        return folder.result(step)
    if total_steps(config, data) > total or folder.lacks_merged_model:
        return None
    log.info(f"This run is already finished. The {_kind(folder)} is in {folder.export}")
    return folder.result(folder.last_step)


def by_role(job: Callable[[Mesh], Result], recipe: Recipe, config: RecipeConfig, mesh: Mesh) -> Result:
    """Runs a recipe's job on the policy's ranks, while those of other roles answer its calls. All return its result."""
    if mesh.role != POLICY:
        with explain_failures(f"raise {mesh.role}.workers with its tp or pp, or lower train.micro_tokens"):
            return serve(mesh, RoleRun(config, mesh, partial(read_inputs, recipe, config, ranks=mesh.world)))
    dismiss(mesh, result := job(mesh))
    return result


def train(recipe: Recipe, config: RecipeConfig, callback: Callback | None, mesh: Mesh) -> Ending:
    """What each rank runs: it reads the inputs, starts or resumes the run, and follows the recipe."""
    folder = RunFolder(config)
    try:
        with explain_failures(memory_advice(config)):
            try:
                source, data, fingerprints = _locked_inputs(recipe, folder, mesh)
            except InputChanged as change:
                if config.run.on_change != "new" or is_restart():
                    raise
                _check_new_start(recipe, folder)
                set_aside(folder, change, mesh)
                folder = RunFolder(config)
                source, data, fingerprints = _locked_inputs(recipe, folder, mesh)
            is_finished = mesh.world.broadcast_object(folder.finished and not folder.lacks_merged_model)
            if is_finished and total_steps(config, data) == folder.record["total_steps"]:
                if mesh.is_rank0 and is_restart():  # an earlier attempt failed only after its work was done
                    folder.report()
                log.info(f"This run is already finished. The {_kind(folder)} is in {folder.export}")
                flush_mirror(folder, mesh.world)
                return Ending(folder.last_step)
            run = Run(recipe, folder, source, data, mesh, fingerprints, callback)
        number = run_recipe(run)
        flush_mirror(folder, mesh.world)
    except OSError as error:
        kind = RunError if error.errno in _LASTING else RetryableError
        raise kind(f"the run in {folder.path} failed: {error}") from error
    finally:
        folder.unlock()
    return Ending(run.step, number)


def _check_new_start(recipe: Recipe, folder: RunFolder) -> None:
    """Checks that the new run can start. The earlier one keeps its name otherwise."""
    for key, path in local_inputs(folder.config):
        if path.is_relative_to(folder.path.resolve()):
            raise InputError(f"{key} is in {folder.path}, which run.on_change would rename; choose another run.dir")
    with quiet():
        source, _ = read_inputs(recipe, folder.config, None)
        source.open()


def _locked_inputs(recipe: Recipe, folder: RunFolder, mesh: Mesh) -> tuple[ModelSource, BatchSource, Fingerprints]:
    if mesh.is_rank0:
        folder.lock(_LOCK_SECONDS * is_restart())
    restore_from_mirror(folder, mesh.world)
    folder.started = mesh.world.broadcast_object(folder.started)
    folder.check_config()
    return _inputs(recipe, folder, mesh.world, exported=True)


def _inputs(
    recipe: Recipe, folder: RunFolder, world: Group, exported: bool
) -> tuple[ModelSource, BatchSource, Fingerprints]:
    """The model and the data, compared with the folder's."""
    source, data = read_inputs(
        recipe, folder.config, folder.started, exported, world, folder.record.get("data_commits")
    )
    fingerprints = Fingerprints(folder, source, data, world)
    fingerprints.add_outside(recipe)
    if folder.finished:
        _check_model(folder, source)
    return source, data, fingerprints


def _kind(folder: RunFolder) -> str:
    """What a finished run's export is called in a message."""
    return "model" if folder.export == folder.model else "adapter"


def _check_model(folder: RunFolder, source: ModelSource) -> None:
    try:
        result = ModelSource(StoredModelConfig(source=str(folder.export)))
        result.open()
        if source.has_tokenizer and source.tokenizer.chat_template and not result.renderer.has_template:
            raise InputError("its chat template is missing")
        if folder.config.lora.rank and source.settings.init == "pretrained":
            read_settings(adapter := adapter_beside(folder.model))
            with open_tensors(adapter / ADAPTER_TENSORS):
                pass
    except InputError as error:
        again = f"Delete {folder.export}, and the same command exports it again" if folder.saved_steps() else ADVICE
        what = f"the {_kind(folder)} of the finished run in {folder.path}"
        raise InputChanged(f"{what} has changed: {error}. {again}") from None


def run_recipe(run: Run) -> int:
    """Runs the recipe, and saves what it can if that ends early. Returns the signal that stopped it, or 0."""
    try:
        with explain_failures(run.memory.advice):
            run.recipe.train(run.config, run)
        if not run.loop_finished:
            raise InputError(f"{run.recipe.name} did not loop over run.steps to its end; a callback can end it early")
    except StopRequested as stop:
        why = f"was interrupted by {signal.Signals(stop.signal).name}" if stop.signal else "has reached run.time_limit"
        run.incidents.record("stopped", current.step, f"The run {why}")
        log.info(f"The run {why}. {run.save_last_step()}.")
        run.roles.wait()
        return stop.signal
    except RetryableError as error:
        raise error.saying(f"step {error.step}: {error}") from None
    except SaveAndAbort as error:
        try:
            saved = run.save_last_step(prune=not isinstance(error, Diverged))
            flush_mirror(run.folder, run.mesh.world)
        except RunError as second:
            saved = f"Also, {second}"
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(f"step {current.step}: {error}. {saved}") from error.__cause__
    finally:
        run.join_saves()
    run.roles.wait()
    return 0


def first_examples(recipe: Recipe, config: RecipeConfig, number: int) -> tuple[ModelSource, Iterator[Example]]:
    """The model's source, and the first examples in training order. No weights are needed."""
    source, data = read_inputs(recipe, config, None)
    return source, data.first_examples(number)


def read_inputs(
    recipe: Recipe,
    config: RecipeConfig,
    now: datetime | None,
    exported: bool = False,
    ranks: Ranks = ALONE,
    commits: object = None,
) -> tuple[ModelSource, BatchSource]:
    """The model's source and the data. For a model that will be `exported`, it checks the tokenizer first.

    The `ranks` share the tokenising, so all of them must call it. `commits` are those that a run has recorded.
    """
    source = ModelSource(config.model, config.train.seed, now, config.vision)
    source.train_through(config.train.qat)
    if exported and source.has_tokenizer:
        check_tokenizer(source)
    with reading_together(ranks), hub.pinned(commits) as found:
        data = recipe.read(config, source)
    data.commits = found
    if exported:
        if config.vision.train != "none" and source.processor and not source.processor.used:
            raise InputError("vision.train has no effect: no row has an image")
        source.trained_up_to(data.longest)
    adopt_template_tokens(source, config.lora)
    return source, data


def adopt_template_tokens(source: ModelSource, lora: LoraConfig) -> None:
    """Once chats have been rendered, makes their end tokens the model's. LoRA also trains the tokens that are new."""
    if source.has_tokenizer and source.renderer.has_turns and source.renderer.end_of_turn is not None:
        source.end_with(source.renderer.end_of_turn)
        source.add_stop_tokens(source.renderer.endings)
    if lora.rank:
        source.train_tokens(untrained_tokens(source))
