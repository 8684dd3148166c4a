"""The microbatch size, recomputation, offloading and tiling for one layout: the fastest that are estimated to fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from drivetrain.config.hardware import Hardware
from drivetrain.config.sections import ParallelConfig, TrainConfig
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.out_of_memory import mlp_tile
from drivetrain.kernels.devices import compiles_well, has_streams
from drivetrain.parallel.dims import ParallelDims
from drivetrain.planning.memory import Memory, host_memory, peak_memory
from drivetrain.planning.stage_sizes import StageSize, stage_sizes
from drivetrain.planning.timing import Timing, step_time
from drivetrain.planning.workload import Workload, microbatches_under

_USABLE = 0.95  # of a device's memory, to leave room for the estimate's error
_COMPILING = 30  # seconds, with nothing in the cache


@dataclass(frozen=True)
class StepEstimate:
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
    def host_gib(self) -> float:
        """The CPU memory that a rank's offloaded activations take."""
        return max(host_memory(self.work, own, self.compute) for own, _ in self.ranks) / 2**30

    @property
    def needs(self) -> float:
        """The device memory that it needs, in GiB, with a margin for error."""
        return self.gib / _USABLE

    @property
    def fits(self) -> bool:
        return self.needs <= self.hardware.memory

    def smallest(self, given: TrainConfig, work: Workload | None = None) -> "StepEstimate":
        """The estimate that needs the least memory under this layout, for this workload or another."""
        work = work or self.work
        base = replace(self.compute, recompute=False, recompute_layers=None, offload_activations=False, mlp_tile=0)
        least = choose(work, self.dims, base, given, self.hardware.model_copy(update={"memory": 0}))
        return replace(least, hardware=self.hardware)


def with_parallel(compute: ComputeSettings, parallel: ParallelConfig) -> ComputeSettings:
    """The compute settings with the `parallel` section's choice of context groups and overlap."""
    return replace(compute, **parallel.model_dump(include={"context_groups", "overlap_experts"}))


def choose(
    work: Workload, dims: ParallelDims, base: ComputeSettings, given: TrainConfig, hardware: Hardware
) -> StepEstimate:
    """The fastest estimate that fits, or else the smallest.

    It chooses the microbatch's token budget and the ways to save activations' memory, unless they are `given`.
    """
    ranks, fitting = _ranks(work, dims), list[StepEstimate]()
    budgets = [given.micro_tokens] if given.micro_tokens else list(_budgets(work, dims, base))
    for saving in _savings(work, base, given):
        found = [StepEstimate(work, dims, replace(saving, micro_tokens=budget), hardware, ranks) for budget in budgets]
        host = hardware.host_memory
        if given.offload_activations is None and host is not None and found[-1].host_gib > host:
            continue
        options = found
        if options[-1].fits:
            is_open = saving.recompute and not (given.recompute or given.recompute_layers or saving.offload_activations)
            fitting += [_fewest_recomputed(option) if is_open else option for option in options if option.fits]
            # Recomputation can pay for larger microbatches only where each of them gathers the weights.
            if hardware.device == "cpu" or dims.shards == 1 or options[0].fits or saving.recompute:
                break
    if not fitting:
        return options[-1]
    return fitting[0] if hardware.device == "cpu" else min(fitting, key=lambda option: option.timing.seconds)


def _savings(work: Workload, base: ComputeSettings, given: TrainConfig) -> Iterator[ComputeSettings]:
    """The open ways to save activations' memory, cheapest first: none, recomputing, offloading too, and tiling too."""
    if not work.trained:
        yield base
        return
    tile = mlp_tile(work.spec, work.examples.longest, base.device)
    tiles = [given.mlp_tile] if given.mlp_tile is not None else [0, tile] if tile else [0]
    offloads = [False, True] if has_streams(base.device) else [False]
    offloads = offloads if given.offload_activations is None else [given.offload_activations]
    if not (given.recompute or given.recompute_layers or given.offload_activations):
        yield from (replace(base, mlp_tile=tile) for tile in (tiles if given.recompute is False else tiles[:1]))
    for tile, offload in product(tiles, offloads) if given.recompute is not False else ():
        layers = given.recompute_layers
        yield replace(base, recompute=True, recompute_layers=layers, offload_activations=offload, mlp_tile=tile)


def _fewest_recomputed(estimate: StepEstimate) -> StepEstimate:
    """An estimate that fits with all layers recomputed, with only as many as it needs to."""

    def recomputing(layers: int) -> StepEstimate:
        return replace(estimate, compute=replace(estimate.compute, recompute_layers=layers))

    counts = range(1, max(own.layers for own, _ in estimate.ranks) // estimate.dims.interleave)
    index = bisect_left(counts, True, key=lambda layers: recomputing(layers).fits)
    return recomputing(counts[index]) if index < len(counts) else estimate


def repays_compiling(estimate: StepEstimate, steps: int) -> bool:
    """Whether `torch.compile` saves more time over these steps than it takes.

    A CPU has its fused kernels without it. FP8 is slower than bf16 unless its casts are compiled.
    """
    if estimate.hardware.device == "cpu" or not compiles_well(estimate.compute.device):
        return False
    eager, compiled = (replace(estimate, compute=replace(estimate.compute, compile=on)) for on in (False, True))
    return estimate.compute.precision == "fp8" or steps * (eager.timing.seconds - compiled.timing.seconds) > _COMPILING


def _budgets(work: Workload, dims: ParallelDims, compute: ComputeSettings) -> Iterator[int]:
    """The token budgets to try for a microbatch, largest first, without any that divides a step as the last did.

    A CPU's matmuls are at full speed by a thousand tokens. In fp32 half as many nearly do, which is the better trade
    for a transformers model, whose layers keep more, and beside a tower, whose activations come on top. So it is for a
    quantised model, whose weights would otherwise take less than its activations.
    """
    budget, least = 32768 * dims.cp, 1024
    if compute.device.type == "cpu":
        heavy, is_quantized = work.spec.transformers or work.spec.vision, work.spec.quantize and work.lora
        budget, least = 640 if (heavy and compute.precision == "fp32") or is_quantized else 1280, 256
    before = None
    while budget >= least:
        division = microbatches_under(work.examples, dims, replace(compute, micro_tokens=budget))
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
