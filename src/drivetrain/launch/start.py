"""Checks a layout, and chooses who starts its ranks."""

import pickle
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from drivetrain.activity import current
from drivetrain.checkpoints.architecture import source_spec
from drivetrain.commands import teach as teaching
from drivetrain.commands import verify as verifying
from drivetrain.config.model import ModelConfig
from drivetrain.config.recipe import (
    DecodingConfig,
    LaunchedConfig,
    RecipeConfig,
    ReferenceRecipeConfig,
    SupervisedRecipeConfig,
)
from drivetrain.config.sections import ParallelConfig
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import InputError
from drivetrain.launch import torchrun
from drivetrain.launch.forked_worker import ForkedWorker, can_fork
from drivetrain.launch.rank import Job, Result, silence
from drivetrain.launch.supervision.restarts import Restarts, SingleAttempt
from drivetrain.launch.supervision.signals import leaving
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.launch.supervision.watchdog import guarded
from drivetrain.parallel.dims import choose_dims
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.online.config import OnlineConfig, RewardConfig, function_name
from drivetrain.results import RunResult, Verification
from drivetrain.training import start


def train(config: RecipeConfig) -> RunResult:
    with silence() if torchrun.follows() else nullcontext():
        if result := start.settled(config):
            return result
        ending = launch(partial(start.train, config), config, Restarts(config))
    # A signal in the last step stops nothing, but the caller's program must still learn of it.
    if number := ending.signal or (0 if current.command else current.stop):
        raise leaving(number, saved=True)
    return ending.result


def verify(config: RecipeConfig, steps: int) -> Verification:
    with silence() if torchrun.follows() else nullcontext():
        return launch(partial(verifying.verify, config, steps), config)


def teach(config: SupervisedRecipeConfig) -> Path:
    """The layout is the teacher's, and need not suit the student."""
    alone = config.model_copy(update={"model": ModelConfig(source=config.distill.teacher or "")})
    with silence() if torchrun.follows() else nullcontext():
        return launch(partial(teaching.teach, config), alone)


def decode(job: Job[Result], config: DecodingConfig) -> Result:
    """Decoding gathers a sharded model, so it might as well not be sharded."""
    whole = config.parallel.model_copy(update={"offload": False, "shards": 1})
    layout = config if runs_here(config) else config.model_copy(update={"parallel": whole})
    with silence() if torchrun.follows() else nullcontext():
        return launch(job, layout)


def runs_here(config: LaunchedConfig) -> bool:
    """Offloading is FSDP's work, which needs a process group even for one rank."""
    offload = isinstance(config, ReferenceRecipeConfig) and config.reference.offload
    alone = config.parallel in (ParallelConfig(), ParallelConfig(workers=1))
    return alone and not (offload or torchrun.world_size() or config.launch.ray)


def launch(job: Job[Result], config: LaunchedConfig, tries: SingleAttempt | None = None) -> Result:
    """Runs the job on every rank, and returns the first rank's result."""
    tries = tries or SingleAttempt()
    if runs_here(config):
        return tries.run(partial(_alone, job, config, tries))

    started, models = torchrun.world_size(), [config.model]
    if isinstance(config, RecipeConfig) and config.frozen_source:
        models.append(ModelConfig(source=config.frozen_source))
    dims = choose_dims(config.parallel, [source_spec(model) for model in models], started)
    if started:
        return torchrun.run(job, dims, config, tries)
    if isinstance(config, OnlineConfig):
        _check_importable(config.reward)
    if config.launch.ray:
        from drivetrain.launch import ray_cluster

        return ray_cluster.run(job, dims, config, tries)
    from drivetrain.launch import local

    return local.run(job, dims, config, tries)


def _alone(job: Job[Result], config: LaunchedConfig, tries: SingleAttempt) -> Result:
    def mesh() -> Mesh:
        return Mesh(choose_device(config.device))

    if isinstance(tries, Restarts) and can_fork():
        with ForkedWorker(job, config, 0, mesh, alone=True) as child:
            return supervise(1, config.timeout, child.poll)
    with guarded(0, 1, config.timeout, tries.record):
        return job(mesh())


def _check_importable(settings: RewardConfig) -> None:
    """Workers get a function by its name, and never run the caller's script."""
    for function in settings.function:
        name = function_name(function)
        try:
            pickle.dumps(function)
            if not name.startswith("__main__:"):
                continue
        except (pickle.PicklingError, AttributeError, TypeError):
            pass
        raise InputError(f"workers cannot import the reward function {name}; put it in a file, and give file.py:name")
