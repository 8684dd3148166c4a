"""What each rank of a pipeline holds of a model, counted without building it."""

import math
from dataclasses import dataclass
from functools import cached_property

from drivetrain.config.lora import LoraConfig
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.pipeline import most_held, stage_layers


@dataclass(frozen=True)
class BlockSize:
    """An average layer, on the tensor and expert rank that has the most of it. The sides are numbers of values."""

    queries: float
    keys: float
    inner: float  # the MLP's width, over all the experts that a token visits
    visits: float  # how many experts that is
    common: float  # parameters that are not in experts
    experts: float
    used: float  # parameters that a token meets
    largest: float  # parameters in one matrix
    adapters: float
    expert_adapters: float


def block_of(shape: ModelSpec, grid: ParallelDims, lora: LoraConfig | None) -> BlockSize:
    width, mixture = shape.width, shape.mixture
    keys = math.ceil(shape.kv_heads / grid.tp) * shape.head_dim
    queries, sparse = keys * shape.heads // shape.kv_heads, len(mixture.layers) / shape.layers if mixture else 0
    dense, narrow, held, visits, router = shape.mlp_width * (1 - sparse) / grid.tp, 0.0, 0.0, 0.0, 0.0
    if mixture:
        dense, narrow = dense + sparse * mixture.shared_width / grid.tp, mixture.width / grid.tp
        held, visits = sparse * math.ceil(mixture.experts / grid.ep), sparse * mixture.active
        router = sparse * mixture.experts
    common = width * (2 * queries + 2 * keys + 3 * dense + router + 2)

    def adapted(**sides: float) -> float:
        wanted = [side for name, side in sides.items() if side and lora and f"{name}_proj" in lora.targets]
        return sum(width + side for side in wanted) * ((lora and lora.rank) or 0)

    return BlockSize(
        queries=queries,
        keys=keys,
        inner=dense + visits * narrow,
        visits=visits,
        common=common,
        experts=3 * width * held * narrow,
        used=common + 3 * width * visits * narrow,
        largest=2 * width * max(dense, held * narrow),
        adapters=adapted(q=queries, k=keys, v=keys, o=queries, gate=dense, up=dense, down=dense),
        expert_adapters=held * adapted(gate=narrow, up=narrow, down=narrow),
    )


@dataclass(frozen=True)
class StageSize:
    shape: ModelSpec
    grid: ParallelDims
    block: BlockSize
    layers: int
    first: bool
    last: bool
    held: int  # forward passes that may wait for their backward pass

    @property
    def table(self) -> float:
        """Parameters in the embedding, or in the head."""
        return math.ceil(self.shape.vocab_size / self.grid.tp) * self.shape.width

    @cached_property
    def tables(self) -> float:
        embeds = self.last and self.shape.ahead > 0 and not self.shape.tied
        ends = 1 if self.grid.stages == 1 and self.shape.tied else max(self.first, embeds) + self.last
        return ends * self.table + self.last * self.shape.ahead * 2 * self.shape.width**2

    @property
    def whole(self) -> float:
        """Its parameters before they are sharded."""
        return self.tables + self.layers * (self.block.common + self.block.experts)

    @cached_property
    def sharded(self) -> float:
        return self._sharded(self.tables + self.layers * self.block.common, self.layers * self.block.experts)

    @cached_property
    def adapters(self) -> float:
        return self._sharded(self.layers * self.block.adapters, self.layers * self.block.expert_adapters)

    def _sharded(self, common: float, experts: float) -> float:
        return common / self.grid.shards + experts / self.grid.expert_shards


def stage_sizes(shape: ModelSpec, grid: ParallelDims, lora: LoraConfig | None = None) -> list[StageSize]:
    """One for each rank of a pipeline, in order."""
    stages, block = stage_layers(shape, grid.stages), block_of(shape, grid, lora)
    return [
        StageSize(
            shape,
            grid,
            block,
            layers=sum(map(len, stages[rank :: grid.pp])) + shape.ahead * (rank == grid.pp - 1),
            first=rank == 0,
            last=rank == grid.pp - 1,
            held=most_held(grid.pp, grid.interleave, rank),
        )
        for rank in range(grid.pp)
    ]
