"""Checks a layout, and chooses who starts its ranks."""

from contextlib import nullcontext
from functools import partial

from drivetrain.config.sections import DpoConfig, Model, Parallel, TrainingConfig
from drivetrain.engine.hardware import choose_device
from drivetrain.formats.source import source_shape
from drivetrain.launch import torchrun
from drivetrain.launch.rank import Job, Result, silence
from drivetrain.parallel.grid import choose_grid
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes import start
from drivetrain.recipes import verify as verifying
from drivetrain.results import RunResult, Verification


def train(config: TrainingConfig) -> RunResult:
    with silence() if torchrun.follows() else nullcontext():
        return start.settled(config) or launch(partial(start.train, config), config)


def verify(config: TrainingConfig, steps: int) -> Verification:
    with silence() if torchrun.follows() else nullcontext():
        return launch(partial(verifying.verify, config, steps), config)


def launch(job: Job[Result], config: TrainingConfig) -> Result:
    """Runs the job on every rank, and returns the first rank's result."""
    started, models, offload = torchrun.world_size(), [config.model], config.parallel.offload
    if isinstance(config, DpoConfig):
        models += [Model(source=config.reference.source)] if config.reference.source else []
        offload |= config.reference.offload
    # Offloading is FSDP's work, which needs a process group even for one rank.
    if config.parallel in (Parallel(), Parallel(workers=1)) and not (started or offload or config.launch.ray):
        return job(Mesh(choose_device(config.train.device)))

    grid = choose_grid(config.parallel, [source_shape(model) for model in models], started)
    if started:
        return torchrun.run(job, grid, config)
    if config.launch.ray:
        from drivetrain.launch import ray_cluster

        return ray_cluster.run(job, grid, config)
    from drivetrain.launch import local

    return local.run(job, grid, config)
