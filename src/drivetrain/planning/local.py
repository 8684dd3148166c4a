"""The settings that a job leaves open, chosen for the machine that it runs on."""

from dataclasses import replace

from drivetrain.config.hardware import HARDWARE, known_gpu
from drivetrain.config.sections import ParallelConfig, TrainConfig
from drivetrain.engine.hardware import (
    ComputeSettings,
    choose_device,
    choose_precision,
    hardware_name,
    host_share,
    total_share,
)
from drivetrain.engine.kernel_selection import with_checked_kernels
from drivetrain.errors import InputError
from drivetrain.kernels.check import has_triton
from drivetrain.kernels.quantization import require
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.choice import StepEstimate, choose, repays_compiling, with_parallel
from drivetrain.planning.workload import BatchStats, Workload


def check_supported(settings: TrainConfig, work: Workload) -> None:
    """Refuses a setting that the models or the installed packages cannot serve."""
    ours = {
        "train.compile": settings.compile,
        'train.precision = "fp8"': settings.precision == "fp8",
        "train.mlp_tile": settings.mlp_tile,
    }
    for running in (spec.transformers for spec in (work.spec, work.scorer) if spec and spec.transformers):
        for key in (key for key, asked in ours.items() if asked):
            raise InputError(f"{key} works only with our decoder, and here {running.reason}")
    if work.optim.state == "int8":
        require("bitsandbytes", 'optim.state = "int8"')


def estimate_locally(
    settings: TrainConfig, work: Workload, mesh: Mesh, parallel: ParallelConfig, steps: int = 0
) -> StepEstimate:
    """The estimate for this machine, with all open compute settings chosen.

    All ranks get the same, but for their device. An unknown GPU counts as an A100 with its own memory.
    """
    check_supported(settings, work)
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    hardware = HARDWARE["cpu"] if device.type == "cpu" else known_gpu(hardware_name(device)) or HARDWARE["a100"]
    memory, host = (min(mesh.world.all_gather_object(own)) / 2**30 for own in (total_share(mesh), host_share()))
    hardware = hardware.model_copy(update={"memory": memory, "host_memory": host})
    kernels = None if settings.fast_kernels else ()
    base = with_parallel(ComputeSettings(device, precision, 0, offload=parallel.offload, kernels=kernels), parallel)
    estimate = choose(work, mesh.dims, base, settings, hardware)
    compiles = settings.compile
    if compiles is None:
        compiles = settings.fast_kernels and has_triton(device) and not work.spec.transformers
        compiles = compiles and repays_compiling(estimate, steps)
    estimate = replace(estimate, compute=replace(estimate.compute, compile=compiles))
    return replace(estimate, compute=estimate.compute.broadcast(mesh))


def frozen_compute(
    settings: TrainConfig, spec: ModelSpec, mesh: Mesh, parallel: ParallelConfig | None = None
) -> ComputeSettings:
    """The compute settings for a model that only scores or decodes, with any amount of input."""
    endless = Workload(spec, BatchStats(2**20, 512, 512, 512), trained=False)
    if settings.precision == "fp8":  # that is for training alone
        settings = settings.model_copy(update={"precision": "bf16"})
    estimate = estimate_locally(settings, endless, mesh, parallel or ParallelConfig())
    return with_checked_kernels(estimate.compute, spec, mesh)
