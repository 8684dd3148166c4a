"""How many ranks each axis has, which ranks those are, and whether a model can be divided that way."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product

import numpy as np

from drivetrain.config.sections import ParallelConfig
from drivetrain.console import plural
from drivetrain.errors import InputError
from drivetrain.model.spec import ModelSpec


@dataclass(frozen=True)
class ParallelDims:
    """Ranks are numbered by pipeline, data, context and tensor index, so that those who talk most are neighbours."""

    workers: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    interleave: int = 1
    shards: int = 1

    @property
    def dp(self) -> int:
        return self.workers // (self.tp * self.pp * self.cp)

    @property
    def decoders(self) -> int:
        """How many sets of ranks decode requests of their own. Context ranks do, as data ranks do."""
        return self.dp * self.cp

    @property
    def stages(self) -> int:
        return self.pp * self.interleave

    @property
    def expert_shards(self) -> int:
        """An expert lives on every ep-th data and context rank, and is sharded over as few as keep its share."""
        return self.shards // math.gcd(self.shards, self.ep)

    def groups(self) -> dict[str, list[list[int]]]:
        """For each kind of group, the ranks of every group of that kind."""
        ranks, expert_shards = np.arange(self.workers), self.expert_shards

        def along(size: int, stride: int) -> list[list[int]]:
            return ranks.reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size).tolist()

        data, pipelines = self.dp * self.cp, along(self.pp, self.workers // self.pp)
        return {
            "tensor": along(self.tp, 1),
            "context": along(self.cp, self.tp),
            "expert": along(self.ep, self.tp),
            "shard": along(self.shards, self.tp),
            "replica": along(data // self.shards, self.tp * self.shards),
            "expert_shard": along(expert_shards, self.tp * self.ep),
            "expert_replica": along(data // (self.ep * expert_shards), self.tp * self.ep * expert_shards),
            "pipeline": pipelines,
            "ends": [sorted({pipeline[0], pipeline[-1]}) for pipeline in pipelines],
        }

    def describe(self) -> str:
        sizes = {"data": self.dp, "tensor": self.tp, "pipeline": self.pp, "context": self.cp}
        parts = [" x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)]
        parts += [f"{self.interleave} stages each"] * (self.interleave > 1)
        parts += [f"experts split over {self.ep}"] * (self.ep > 1)
        if self.dp * self.cp > 1:
            parts.append(f"weights sharded over {self.shards}" if self.shards > 1 else "weights replicated")
        return f"{plural(self.workers, 'worker')}: {', '.join(parts)}"


def shard_range(total: int, parts: int, index: int) -> range:
    """One of the nearly equal runs that `range(total)` divides into."""
    return range(total * index // parts, total * (index + 1) // parts)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choose_dims(settings: ParallelConfig, shapes: list[ModelSpec], started: int | None = None) -> ParallelDims:
    """`started` is the number of ranks that someone else has launched. The grid must suit all the shapes."""
    if started and settings.workers not in (None, started):
        raise InputError(f"parallel.workers is {settings.workers}, but {started} processes were started")
    sizes = settings.model_dump(include={"tp", "pp", "cp", "ep", "interleave"})
    wish = ParallelDims(shards=settings.shards or 1, **sizes)
    wish = replace(wish, workers=started or settings.workers or _fewest_workers(wish))
    if problem := next(problems(wish, shapes), None):
        nearest = _nearest(wish, shapes, fixed=bool(started))
        flags = "".join(f"\n  {_flags(grid, wish)}" for grid in nearest)
        raise InputError(f"this layout cannot work: {problem}. These changes give the nearest that can:{flags}")
    return replace(wish, shards=settings.shards or wish.dp * wish.cp)


def _fewest_workers(grid: ParallelDims) -> int:
    return grid.tp * grid.pp * math.lcm(grid.cp, grid.ep, grid.shards)


def problems(grid: ParallelDims, shapes: list[ModelSpec]) -> Iterator[str]:
    for shape in shapes:
        mixture = shape.mixture
        widths = [shape.mlp_width, *([mixture.width, mixture.shared_width or mixture.width] if mixture else [])]
        if grid.tp > shape.kv_heads:
            yield f"parallel.tp is {grid.tp}, but the model has {plural(shape.kv_heads, 'key-value head')}"
        if grid.tp > min(widths):
            yield f"parallel.tp is {grid.tp}, but one of the model's MLPs is only {min(widths)} wide"
        if grid.cp > (heads := shape.kv_heads // grid.tp * (shape.heads // shape.kv_heads)):
            yield f"parallel.cp is {grid.cp}, but a rank has only {plural(heads, 'attention head')} to share out"
        if grid.stages > shape.layers:
            yield f"the pipeline has {grid.stages} stages, but the model has {plural(shape.layers, 'layer')}"
        # A dense reference may stand beside a policy with experts.
        if grid.ep > (mixture.experts if mixture else 1) and (mixture or shape is shapes[0]):
            yield f"parallel.ep is {grid.ep}, but the model has {mixture.experts if mixture else 'no'} experts"
    if grid.interleave > 1 and grid.pp == 1:
        yield "parallel.interleave needs a pipeline, and parallel.pp is 1"
    if grid.workers % (block := grid.tp * grid.pp * grid.cp):
        yield f"tp * pp * cp is {block}, which does not divide {plural(grid.workers, 'worker')}"
    for key in ("ep", "shards"):
        if grid.dp * grid.cp % getattr(grid, key):
            yield f"parallel.{key} must divide workers / (tp * pp), which is {grid.dp * grid.cp}"


def _nearest(wish: ParallelDims, shapes: list[ModelSpec], fixed: bool) -> list[ParallelDims]:
    def distance(grid: ParallelDims) -> tuple[float, int]:
        """Of two that are equally near, the one that splits the model more is likelier to fit."""
        ratios = [size / getattr(wish, key) for key, size in asdict(grid).items()]
        return sum(abs(math.log(ratio)) + (ratio != 1) for ratio in ratios), grid.dp

    shape, unit, candidates = shapes[0], _fewest_workers(wish), []
    if not fixed:
        candidates = [replace(wish, workers=unit * max(1, wish.workers // unit + up)) for up in (0, 1)]
    limits = shape.kv_heads, shape.layers, shape.heads, shape.mixture.experts if shape.mixture else 1
    factors = divisors(wish.workers)
    for tp, pp, cp, ep in product(*([size for size in factors if size <= limit] for limit in limits)):
        interleave = min(wish.interleave, shape.layers // pp) if pp > 1 else 1
        candidates.append(
            ParallelDims(wish.workers, tp, pp, cp, ep, interleave, math.gcd(wish.shards, wish.workers // (tp * pp)))
        )
    return sorted((grid for grid in dict.fromkeys(candidates) if not any(problems(grid, shapes))), key=distance)[:3]


def _flags(grid: ParallelDims, wish: ParallelDims) -> str:
    changes = {key: size for key, size in asdict(grid).items() if size != getattr(wish, key)}
    return " ".join(f"--parallel.{key} {size}" for key, size in ({"workers": grid.workers} | changes).items())
