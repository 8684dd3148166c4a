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
    def decoding_replicas(self) -> int:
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
            "tp_group": along(self.tp, 1),
            "cp_group": along(self.cp, self.tp),
            "ep_group": along(self.ep, self.tp),
            "shard_group": along(self.shards, self.tp),
            "replica_group": along(data // self.shards, self.tp * self.shards),
            "expert_shard_group": along(expert_shards, self.tp * self.ep),
            "expert_replica_group": along(data // (self.ep * expert_shards), self.tp * self.ep * expert_shards),
            "pp_group": pipelines,
            "embedding_group": [sorted({pipeline[0], pipeline[-1]}) for pipeline in pipelines],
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
        flags = "".join(f"\n  {_flags(dims, wish)}" for dims in nearest)
        raise InputError(f"this layout cannot work: {problem}. These changes give the nearest that can:{flags}")
    return replace(wish, shards=settings.shards or wish.dp * wish.cp)


def _fewest_workers(dims: ParallelDims) -> int:
    return dims.tp * dims.pp * math.lcm(dims.cp, dims.ep, dims.shards)


def problems(dims: ParallelDims, shapes: list[ModelSpec]) -> Iterator[str]:
    for spec in shapes:
        moe = spec.moe
        widths = [
            spec.intermediate_size,
            *([moe.intermediate_size, moe.shared_intermediate_size or moe.intermediate_size] if moe else []),
        ]
        if dims.tp > spec.num_kv_heads:
            yield f"parallel.tp is {dims.tp}, but the model has {plural(spec.num_kv_heads, 'key-value head')}"
        if dims.tp > min(widths):
            yield f"parallel.tp is {dims.tp}, but one of the model's MLPs is only {min(widths)} wide"
        if dims.cp > (heads := spec.num_kv_heads // dims.tp * (spec.num_heads // spec.num_kv_heads)):
            yield f"parallel.cp is {dims.cp}, but a rank has only {plural(heads, 'attention head')} to share out"
        if dims.stages > spec.num_layers:
            yield f"the pipeline has {dims.stages} stages, but the model has {plural(spec.num_layers, 'layer')}"
        # A dense reference may stand beside a policy with experts.
        if dims.ep > (moe.num_experts if moe else 1) and (moe or spec is shapes[0]):
            yield f"parallel.ep is {dims.ep}, but the model has {moe.num_experts if moe else 'no'} experts"
    if dims.interleave > 1 and dims.pp == 1:
        yield "parallel.interleave needs a pipeline, and parallel.pp is 1"
    if dims.workers % (block := dims.tp * dims.pp * dims.cp):
        yield f"tp * pp * cp is {block}, which does not divide {plural(dims.workers, 'worker')}"
    for key in ("ep", "shards"):
        if dims.dp * dims.cp % getattr(dims, key):
            yield f"parallel.{key} must divide workers / (tp * pp), which is {dims.dp * dims.cp}"


def _nearest(wish: ParallelDims, shapes: list[ModelSpec], fixed: bool) -> list[ParallelDims]:
    def distance(dims: ParallelDims) -> tuple[float, int]:
        """Of two that are equally near, the one that splits the model more is likelier to fit."""
        ratios = [size / getattr(wish, key) for key, size in asdict(dims).items()]
        return sum(abs(math.log(ratio)) + (ratio != 1) for ratio in ratios), dims.dp

    spec, unit, candidates = shapes[0], _fewest_workers(wish), []
    if not fixed:
        candidates = [replace(wish, workers=unit * max(1, wish.workers // unit + up)) for up in (0, 1)]
    limits = spec.num_kv_heads, spec.num_layers, spec.num_heads, spec.moe.num_experts if spec.moe else 1
    factors = divisors(wish.workers)
    for tp, pp, cp, ep in product(*([size for size in factors if size <= limit] for limit in limits)):
        interleave = min(wish.interleave, spec.num_layers // pp) if pp > 1 else 1
        candidates.append(
            ParallelDims(wish.workers, tp, pp, cp, ep, interleave, math.gcd(wish.shards, wish.workers // (tp * pp)))
        )
    return sorted((dims for dims in dict.fromkeys(candidates) if not any(problems(dims, shapes))), key=distance)[:3]


def _flags(dims: ParallelDims, wish: ParallelDims) -> str:
    changes = {key: size for key, size in asdict(dims).items() if size != getattr(wish, key)}
    return " ".join(f"--parallel.{key} {size}" for key, size in ({"workers": dims.workers} | changes).items())
