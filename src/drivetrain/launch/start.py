"""Checks a layout, and chooses who starts its ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from drivetrain.activity import current
from drivetrain.checkpoints.architecture import source_spec
from drivetrain.config.model import ModelConfig
from drivetrain.config.recipe import DecodingConfig, LaunchedConfig, RecipeConfig
from drivetrain.config.sections import ParallelConfig
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import CallbackFailed
from drivetrain.launch import torchrun
from drivetrain.launch.forked_worker import ForkedWorker, can_fork
from drivetrain.launch.process import RpcHandler, ask_launcher
from drivetrain.launch.rank import Job, PickledJob, Result, silence
from drivetrain.launch.supervision.restarts import Restarts, SingleAttempt
from drivetrain.launch.supervision.signals import leaving
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.launch.supervision.watchdog import guarded
from drivetrain.parallel.dims import ParallelDims, choose_dims, role_dims
from drivetrain.parallel.mesh import Mesh
from drivetrain.results import RunResult
from drivetrain.training import start
from drivetrain.training.folder import RunFolder
from drivetrain.training.recipe import Recipe
from drivetrain.training.run import Callback


def train(recipe: Recipe, config: RecipeConfig, callback: Callback | None = None) -> RunResult:
    """Takes a run to its end, with restarts. Where it can be, the callback is called in this process."""
    with _quiet_follower():
        if result := start.finished_result(recipe, config):
            return result
        has_local_ranks = not (runs_here(config) or torchrun.world_size() or config.launch.ray)
        on_rank0 = ask_launcher if callback and has_local_ranks else callback
        job = partial(start.by_role, partial(start.train, recipe, config, on_rank0), recipe, config)
        try:
            ending = launch(job, config, Restarts(config), callback)
        except CallbackFailed as failure:
            raise failure.__cause__ or failure from None
    # A signal in the last step stops nothing, but the caller's program must still learn of it.
    if number := ending.signal or (0 if current.command else current.stop):
        raise leaving(number, saved=True)
    return RunFolder(config).result(ending.step)


def decode(job: Job[Result], config: DecodingConfig, others: Sequence[str] = ()) -> Result:
    """Runs a job that only decodes, with any `others` too. That gathers a sharded model, so it is not sharded."""
    whole = config.parallel.model_copy(update={"offload": False, "shards": 1})
    return launch(job, config if runs_here(config) else config.model_copy(update={"parallel": whole}), others=others)


def runs_here(config: LaunchedConfig) -> bool:
    """Whether this process is the only rank. Offloading is FSDP's work, which needs a process group even for one."""
    alone = config.parallel in (ParallelConfig(), ParallelConfig(workers=1))
    if isinstance(config, RecipeConfig) and (
        config.separate_roles or (config.reference_settings and config.reference_settings.offload)
    ):
        return False
    return alone and not (torchrun.world_size() or config.launch.ray)


def launch(
    job: Job[Result],
    config: LaunchedConfig,
    attempts: SingleAttempt | None = None,
    rpc_handler: RpcHandler = None,
    others: Sequence[str] = (),
) -> Result:
    """Runs the job on every rank, and returns rank 0's result. Only local ranks can ask for an `rpc_handler`.

    The layout must suit the config's models, and the `others`.
    """
    attempts = attempts or SingleAttempt()
    if runs_here(config):
        return attempts.run(partial(_run_single_rank, job, config, attempts))

    started, others = torchrun.world_size(), config.frozen_sources if isinstance(config, RecipeConfig) else others
    models = [config.model, *(ModelConfig(source=name) for name in others)]
    with _quiet_follower():
        dims = choose_dims(config.parallel, [source_spec(model) for model in models], started, _roles(config))
        if started:
            return torchrun.run(job, dims, config, attempts)
    if config.launch.ray:
        from drivetrain.launch import ray_cluster

        return ray_cluster.run(PickledJob(job), dims, config, attempts)
    from drivetrain.launch import local

    return local.run(job, dims, config, attempts, rpc_handler)


def _roles(config: LaunchedConfig) -> tuple[tuple[str, ParallelDims], ...]:
    """The layout of each role that has its own workers. A reward model that does not suit its layout is held whole."""
    if not isinstance(config, RecipeConfig):
        return ()
    named = config.reference_settings and config.reference_settings.source
    models = {"reference": [ModelConfig(source=named) if named else config.model], "sampling": [config.model]}
    return tuple(
        (name, role_dims(name, settings, list(map(source_spec, models.get(name, [])))))
        for name, settings in config.separate_roles.items()
    )


def _quiet_follower() -> AbstractContextManager[None]:
    """Under torchrun, silences every rank but the first."""
    return silence() if torchrun.is_nonzero_rank() else nullcontext()


def _run_single_rank(job: Job[Result], config: LaunchedConfig, attempts: SingleAttempt) -> Result:
    def mesh() -> Mesh:
        return Mesh(choose_device(config.device))

    if isinstance(attempts, Restarts) and can_fork():
        with ForkedWorker(job, config, 0, mesh, alone=True) as child:
            return supervise(1, config.timeout, child.poll)
    with guarded(0, 1, config.timeout, attempts.record):
        return job(mesh())
