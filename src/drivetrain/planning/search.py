"""The layouts of some devices that fit, and if there are none, what would."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from drivetrain.config.hardware import Hardware
from drivetrain.config.sections import ParallelConfig, TrainConfig
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.parallel.dims import ParallelDims, divisors, most_heads, problems
from drivetrain.planning.choice import StepEstimate, choose, with_parallel
from drivetrain.planning.workload import Workload

_INTERLEAVES = (1, 2, 4)


@dataclass(frozen=True)
class LayoutSearch:
    """A search over the parallel layouts of some devices, for one workload."""

    work: Workload
    devices: int
    settings: ParallelConfig  # the sizes that it gives are kept
    compute: ComputeSettings
    train: TrainConfig  # likewise
    hardware: Hardware

    def fitting(self) -> list[StepEstimate]:
        """The layouts that fit, fastest first.

        Each (tp, pp, cp, ep) comes once, at its best sharding and interleave.
        """
        best: dict[tuple[int, ...], StepEstimate] = {}
        for each in sorted((each for each in self.estimates() if each.fits), key=_sort_key):
            best.setdefault((each.dims.tp, each.dims.pp, each.dims.cp, each.dims.ep), each)
        return list(best.values())

    def smallest(self) -> StepEstimate | None:
        """The layout that needs the least memory, or None if none can divide the model over these devices."""
        return min(self.estimates(sharded=True), key=lambda each: each.gib, default=None)

    def any_fits(self) -> bool:
        return any(each.fits for each in self.estimates(sharded=True))

    def estimates(self, sharded: bool = False) -> Iterator[StepEstimate]:
        """An estimate for each candidate. With `sharded`, only for those that need the least memory."""
        for dims in self.candidates(sharded):
            yield choose(self.work, dims, with_parallel(self.compute, self.settings), self.train, self.hardware)

    def candidates(self, sharded: bool = False) -> Iterator[ParallelDims]:
        """The valid layouts that keep the degrees which the settings give."""
        spec, given = self.work.spec, self.settings.model_dump(exclude_unset=True, exclude_none=True)
        specs, factors = [spec, self.work.scorer or spec], divisors(self.devices)

        def sizes(key: str, usual: list[int]) -> list[int]:
            return [given[key]] if key in given else usual

        experts = spec.moe.num_experts if spec.moe else 1
        limits = {"tp": most_heads(spec), "pp": spec.num_layers, "cp": most_heads(spec), "ep": experts}
        for tp, pp, cp, ep in product(*(sizes(key, [n for n in factors if n <= top]) for key, top in limits.items())):
            if self.devices % (tp * pp * math.lcm(cp, ep)):
                continue
            data = self.devices // (tp * pp)
            shards = {data} if sharded else {1, math.gcd(data, max(1, self.hardware.node // tp)), data}
            stages = [1] if sharded else list(_INTERLEAVES)
            for interleave, shard in product(sizes("interleave", stages), sizes("shards", sorted(shards))):
                dims = ParallelDims(self.devices, tp, pp, cp, ep, interleave, shard)
                if not any(problems(dims, specs)):
                    yield dims


def _sort_key(estimate: StepEstimate) -> float:
    """The sort key: step time, with a 1% penalty for each axis, as the estimate cannot tell closer layouts apart."""
    dims = estimate.dims
    return estimate.timing.seconds * 1.01 ** sum(size > 1 for size in (dims.tp, dims.pp, dims.cp, dims.interleave))
