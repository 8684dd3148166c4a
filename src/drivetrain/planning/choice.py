"""The microbatch size and recomputation for one layout: the fastest that are estimated to fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from drivetrain.config.hardware import Hardware
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.parallel.dims import ParallelDims
from drivetrain.planning.memory import Memory, peak_memory
from drivetrain.planning.stage_sizes import StageSize, stage_sizes
from drivetrain.planning.timing import Timing, step_time
from drivetrain.planning.workload import Workload, microbatches

_USABLE = 0.95  # of a device's memory, to leave room for the estimate's error
_COMPILING = 30  # seconds, with nothing in the cache


@dataclass(frozen=True)
class Estimate:
    """The estimated memory and step time of a workload under one layout and its compute settings."""

    work: Workload
    dims: ParallelDims
    compute: ComputeSettings
    hardware: Hardware
    ranks: list[tuple[StageSize, StageSize | None]]  # of a pipeline, those that may be the fullest or the slowest

    @cached_property
    def memory(self) -> Memory:
        """The peak memory of the fullest rank."""
        each = (peak_memory(self.work, *rank, self.compute, self.hardware) for rank in self.ranks)
        return max(each, key=lambda memory: sum(memory.values()))

    @cached_property
    def timing(self) -> Timing:
        """The step time of the slowest rank."""
        each = (step_time(self.work, *rank, self.compute, self.hardware) for rank in self.ranks)
        return max(each, key=lambda timing: timing.seconds)

    @property
    def gib(self) -> float:
        return sum(self.memory.values()) / 2**30

    @property
    def needs(self) -> float:
        """The device memory that it needs, in GiB, with a margin for error."""
        return self.gib / _USABLE

    @property
    def fits(self) -> bool:
        return self.needs <= self.hardware.memory


def choose(
    work: Workload, dims: ParallelDims, base: ComputeSettings, recompute: bool | None, hardware: Hardware
) -> Estimate:
    """The fastest estimate that fits, or else the smallest.

    It chooses `recompute` if that is None, and the microbatch's token budget if `base` has none.
    """
    ranks, fitting = _ranks(work, dims), list[Estimate]()
    budgets = [base.micro_tokens] if base.micro_tokens else list(_budgets(work, dims, base))
    choices = (False, True) if work.trained else (False,)
    for choice in choices if recompute is None else (recompute,):
        settings = (replace(base, micro_tokens=budget, recompute=choice) for budget in budgets)
        options = [Estimate(work, dims, compute, hardware, ranks) for compute in settings]
        if options[-1].fits:
            fitting += [option for option in options if option.fits]
            # Recomputation can pay for larger microbatches only where each of them gathers the weights.
            if hardware.device == "cpu" or dims.shards == 1 or options[0].fits:
                break
    if not fitting:
        return options[-1]
    return fitting[0] if hardware.device == "cpu" else min(fitting, key=lambda option: option.timing.seconds)


def repays_compiling(estimate: Estimate, steps: int) -> bool:
    """Whether `torch.compile` saves more time over these steps than it takes.

    A CPU has its fused kernels without it. FP8 is slower than bf16 unless its casts are compiled.
    """
    if estimate.hardware.device == "cpu":
        return False
    eager, compiled = (replace(estimate, compute=replace(estimate.compute, compile=on)) for on in (False, True))
    return estimate.compute.precision == "fp8" or steps * (eager.timing.seconds - compiled.timing.seconds) > _COMPILING


def _budgets(work: Workload, dims: ParallelDims, compute: ComputeSettings) -> Iterator[int]:
    """The token budgets to try for a microbatch, largest first, without any that divides a step as the last did.

    A CPU's matmuls are at full speed by a thousand tokens. In fp32 half as many nearly do, which is the better trade
    for a transformers model, whose layers keep more, and beside a tower, whose activations come on top.
    """
    budget, least = 32768 * dims.cp, 1024
    if compute.device.type == "cpu":
        heavy = work.spec.transformers or work.spec.vision
        budget, least = 640 if heavy and compute.precision == "fp32" else 1280, 256
    before = None
    while budget >= least:
        division = microbatches(work.examples, dims, budget)
        if division != before:
            yield budget
        before, budget = division, budget // 2


def _ranks(work: Workload, dims: ParallelDims) -> list[tuple[StageSize, StageSize | None]]:
    """The model's and the scorer's sizes on the pipeline ranks that may be the fullest or the slowest.

    A later rank holds fewer microbatches, so it matters only if it has more or larger layers, or the head.
    """
    own = stage_sizes(work.spec, dims, work.lora)
    scorer = stage_sizes(work.scorer, dims) if work.scorer else None
    fullest = max(range(dims.pp), key=lambda rank: own[rank].whole - own[rank].tables)
    busiest = max(range(dims.pp), key=lambda rank: own[rank].held * own[rank].layers * own[rank].block.used)
    return [(own[rank], scorer[rank] if scorer else None) for rank in sorted({0, fullest, busiest, dims.pp - 1})]
