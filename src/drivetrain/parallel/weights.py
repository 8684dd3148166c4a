"""A rank's share of a model: every axis applied, and an account of which ranks hold the same weights."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from drivetrain.config.lora import LoraConfig
from drivetrain.data.example import Example
from drivetrain.model.canonical import Region, TensorShard, canonical_shapes, pieces, whole, within
from drivetrain.model.decoder import Decoder
from drivetrain.model.lora import add_adapters, is_adapter
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.context import apply_cp
from drivetrain.parallel.data import ParameterStore, Replicated, Sharded
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.experts import apply_ep
from drivetrain.parallel.group import Value
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.pipeline import stage_layers
from drivetrain.parallel.replicas import OverlappedGradReducer
from drivetrain.parallel.tensor import apply_tp

_COPIES = ("replica", "expert_replica", "tensor", "ends")  # the groups whose members may hold the same weights


class ParallelModel:
    def __init__(
        self,
        shape: ModelSpec,
        mesh: Mesh,
        dtype: torch.dtype,
        trained: bool,
        offload: bool,
        lora: LoraConfig | None = None,
    ) -> None:
        """With `lora`, only the adapters are trained."""
        self.shape, self.mesh, self.lora, self.sizes = shape, mesh, lora, canonical_shapes(shape, lora)
        self._trained = trained
        self.stages: list[Decoder] = []
        self._stores: list[ParameterStore] = []
        self.early_sums = OverlappedGradReducer()
        self._copies: dict[str, set[str]] = {}  # for each parameter, the groups in which it is the same
        for stage, split in self._empty_stages(decoding=False):
            self.stages.append(stage)
            if mesh.context.size > 1:
                apply_cp(stage, mesh.context, mesh.device)
            for name, parameter in stage.named_parameters():
                parameter.requires_grad_(self.trains(name))
                self._copies[name] = copies = {_replicas(name)}
                copies |= set() if name in split else {"tensor"}
                twice = ("embed_tokens", "lm_head") if shape.tied else ("embed_tokens",) * shape.ahead
                copies |= {"ends"} if name.startswith(twice) and ".lora_" not in name else set()
            if mesh.shard.size > 1 or offload:
                self._stores.append(Sharded(stage, mesh, dtype, offload))
            else:
                self._stores.append(store := Replicated(stage, mesh.device, dtype))
                for name, working in self.trained(store.working()).items():
                    if (group := getattr(mesh, _replicas(name))).size > 1:
                        self.early_sums.watch(name, working, store.masters[name], group)

    @property
    def masters(self) -> dict[str, Tensor]:
        return {name: master for store in self._stores for name, master in store.masters.items()}

    def trains(self, name: str) -> bool:
        """Of a parameter's name, or a canonical one."""
        return self._trained and (self.lora is None or is_adapter(name))

    def trained(self, named: Mapping[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in named.items() if self.trains(name)}

    def work(self, examples: list[Example]) -> float:
        """About this rank's part of the multiply-adds in their forward pass."""
        shape, grid = self.shape, self.mesh.grid
        layers = sum(len(stage.layers) + len(stage.ahead) for stage in self.stages)
        body = sum(shape.work(example.size, 0) for example in examples)
        head = shape.work(0, sum(example.target_count for example in examples)) * self.stages[-1].last
        part = max(len(shard_range(shape.kv_heads, grid.tp, self.mesh.tensor.rank)) / shape.kv_heads, 1 / grid.tp)
        return (body * layers / (shape.layers + shape.ahead) + head) * part / grid.cp

    def refresh(self) -> None:
        """Call after the masters change."""
        for store in self._stores:
            store.refresh()

    def decoding_stages(self) -> list[Decoder]:
        """The stages with their data and context shards gathered. They are valid until the masters change."""
        stages = [stage for stage, _ in self._empty_stages(decoding=True)]
        for stage, store in zip(stages, self._stores, strict=True):
            stage.adopt({name: nn.Parameter(tensor.detach(), False) for name, tensor in store.working().items()})
            if stage.last and stage.lm_head.adapter:  # or it would be added at every token
                stage.lm_head.weight, stage.lm_head.adapter = nn.Parameter(stage.lm_head.matrix(), False), None
        return stages

    def fill(self, read: Callable[[str, tuple[int, ...]], Tensor], threads: int = 1) -> None:
        """`read` gives a whole canonical tensor, from its name and size. Each thread holds one at a time."""

        def fill_one(name: str, piece: TensorShard) -> None:
            piece.view.copy_(read(name, self.sizes[name])[within(piece.box)])

        pieces = self.pieces(self.masters)
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(fill_one, pieces, pieces.values()))

    def gradients(self) -> dict[str, Tensor]:
        """Takes the masters' gradients, summed over all ranks. The next backward pass starts from none."""
        masters = self.masters
        with comm_stats.passes(self.mesh.device):
            summed = {(name, _replicas(name)) for name in self.early_sums.finish()}
        taken = (item for store in self._stores for item in self.trained(store.take_gradients()).items())
        gradients = {name: torch.zeros_like(masters[name]) if grad is None else grad for name, grad in taken}
        for kind in _COPIES:
            names = (name for name in gradients if kind in self._copies[name] and (name, kind) not in summed)
            shared = (gradients[name] for name in names if gradients[name].numel())
            with comm_stats.passes(self.mesh.device):
                getattr(self.mesh, kind).sum_each(shared)
        return gradients

    def owned(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that this rank answers for. Ranks with the same weights take turns, layer by layer."""

        def owns(name: str) -> bool:
            turn = int(name.split(".")[1]) if name.startswith("layers.") else 0
            return all(turn % (group := getattr(self.mesh, kind)).size == group.rank for kind in self._copies[name])

        return {name: tensor for name, tensor in tensors.items() if owns(name)}

    def norm(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Over the whole model, of tensors that mirror some of the masters."""
        squares = square_sum([next(iter(self.masters.values())).new_zeros(1), *self.owned(tensors).values()])
        return self.mesh.world.sum(squares).sqrt().float()

    def pieces(self, tensors: Mapping[str, Tensor]) -> dict[str, TensorShard]:
        """By canonical name, of tensors that mirror the masters."""
        return {
            part: piece
            for stage, store in zip(self.stages, self._stores, strict=True)
            for name, held in store.held.items()
            if name in tensors
            for part, piece in pieces(stage, name, tensors[name], held)
        }

    def gathered(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each whole canonical tensor in turn, on the leading rank only. Every rank must run it to its end."""
        world, mine = self.mesh.world, self.pieces(self.owned(tensors))
        boxes: list[dict[str, Region]] = world.collect({name: piece.box for name, piece in mine.items()})
        for name, size in self.sizes.items():
            if not any(name in held for held in boxes):
                continue
            if not self.mesh.leads:
                if name in mine:
                    world.send(mine[name].view.cpu().float(), 0)
            elif boxes[0].get(name) == whole(size):
                yield name, mine[name].view.cpu()
            else:
                tensor = torch.empty(size)
                for rank, box in ((rank, held[name]) for rank, held in enumerate(boxes) if name in held):
                    part = world.receive(tensor.new_empty(list(map(len, box))), rank) if rank else mine[name].view
                    tensor[within(box)] = part
                yield name, tensor

    def _empty_stages(self, decoding: bool) -> Iterator[tuple[Decoder, set[str]]]:
        """This rank's, on the meta device, each with the names of the parameters that the tensor axis splits."""
        mesh = self.mesh
        for layers in stage_layers(self.shape, mesh.grid.stages)[mesh.pipeline.rank :: mesh.pipeline.size]:
            with torch.device("meta"):
                stage = Decoder(self.shape, layers)
                if mesh.expert.size > 1:
                    apply_ep(stage, mesh.expert)
                add_adapters(stage, self.lora, mesh.device)
                split = apply_tp(stage, mesh.tensor, decoding) if mesh.tensor.size > 1 else set()
            yield stage, split


def _replicas(name: str) -> str:
    return "expert_replica" if ".experts." in name else "replica"


def square_sum(tensors: list[Tensor]) -> Tensor:
    """Row by row: on a CPU, torch's norm of a whole large tensor loses its third digit."""
    rows = [torch.linalg.vector_norm(tensor.detach(), dim=-1).flatten() for tensor in tensors]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64).square()
