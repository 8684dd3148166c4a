"""A rank's part of a model with every kind of parallelism applied, and which ranks replicate each weight."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from drivetrain.config.lora import LoraConfig
from drivetrain.data.example import Example
from drivetrain.model.canonical import Region, TensorShard, canonical_shapes, full_region, shards, slices_in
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

# The groups whose members may hold the same weights.
_REPLICA_GROUPS = ("replica_group", "expert_replica_group", "tp_group", "embedding_group")


class ParallelModel:
    """This rank's pipeline stages and their master weights, with gradient reduction and access by canonical name."""

    def __init__(
        self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, trained: bool, offload: bool, lora: LoraConfig | None
    ) -> None:
        """With `lora`, only the adapters are trained."""
        self.spec, self.mesh, self.lora, self.canonical_shapes = spec, mesh, lora, canonical_shapes(spec, lora)
        self.requires_grad, self.dtype = trained, dtype
        self.stages: list[Decoder] = []
        self._stores: list[ParameterStore] = []
        self.grad_reducer = OverlappedGradReducer()
        self._replicated_in: dict[str, set[str]] = {}  # for each parameter, the groups in which it is the same
        # The last stage has a copy of the embedding if the head is tied to it, or for multi-token prediction.
        on_both_ends = ("embed_tokens", "lm_head") if spec.tied_embeddings else ("embed_tokens",)
        has_copy = spec.tied_embeddings or spec.mtp_depth > 0
        for stage, split in self._empty_stages(decoding=False):
            self.stages.append(stage)
            if mesh.cp_group.size > 1:
                apply_cp(stage, mesh.cp_group, mesh.device)
            for name, parameter in stage.named_parameters():
                parameter.requires_grad_(self.is_trainable(name))
                self._replicated_in[name] = groups = {_replica_group(name)}
                if name not in split:
                    groups.add("tp_group")
                if has_copy and name.startswith(on_both_ends) and ".lora_" not in name:
                    groups.add("embedding_group")
            if mesh.shard_group.size > 1 or offload:
                self._stores.append(Sharded(stage, mesh, dtype, offload))
            else:
                store = Replicated(stage, mesh.device, dtype)
                self._stores.append(store)
                for name, working in self.trainable(store.working()).items():
                    if (group := getattr(mesh, _replica_group(name))).size > 1:
                        self.grad_reducer.watch(name, working, store.masters[name], group)

    @property
    def masters(self) -> dict[str, Tensor]:
        """This rank's master weights, by parameter name."""
        return {name: master for store in self._stores for name, master in store.masters.items()}

    def is_trainable(self, name: str) -> bool:
        """Whether the parameter or canonical tensor of this name is trained."""
        return self.requires_grad and (self.lora is None or is_adapter(name))

    def trainable(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """The entries whose names are those of trained tensors."""
        return {name: value for name, value in named.items() if self.is_trainable(name)}

    def forward_macs(self, examples: list[Example]) -> float:
        """About this rank's part of the multiply-adds in their forward pass."""
        spec, dims = self.spec, self.mesh.dims
        layers = sum(len(stage.layers) + len(stage.ahead) for stage in self.stages)
        body = sum(spec.forward_macs(example.size, 0) for example in examples)
        head = spec.forward_macs(0, sum(example.target_count for example in examples)) * self.stages[-1].is_last_stage
        kv_heads = len(shard_range(spec.num_kv_heads, dims.tp, self.mesh.tp_group.rank))
        part = max(kv_heads / spec.num_kv_heads, 1 / dims.tp)
        return (body * layers / (spec.num_layers + spec.mtp_depth) + head) * part / dims.cp

    def sync_working_weights(self) -> None:
        """Updates the working copies. Call it after the master weights change."""
        for store in self._stores:
            store.refresh()

    def decoding_stages(self) -> list[Decoder]:
        """The stages with their data and context shards gathered. They are valid until the masters change."""
        stages = [stage for stage, _ in self._empty_stages(decoding=True)]
        for stage, store in zip(stages, self._stores, strict=True):
            stage.adopt({name: nn.Parameter(tensor.detach(), False) for name, tensor in store.working().items()})
            if stage.is_last_stage and stage.lm_head.adapter:  # or it would be added at every token
                stage.lm_head.weight, stage.lm_head.adapter = nn.Parameter(stage.lm_head.matrix(), False), None
        return stages

    def load_weights(self, read: Callable[[str, tuple[int, ...]], Tensor], threads: int = 1) -> None:
        """Loads the master weights.

        `read` gives a whole canonical tensor, from its name and size. Each thread holds one at a time.
        """

        def fill_one(name: str, shard: TensorShard) -> None:
            shard.view.copy_(read(name, self.canonical_shapes[name])[slices_in(shard.region)])

        shards = self.shards(self.masters)
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(fill_one, shards, shards.values()))

    def reduce_gradients(self) -> dict[str, Tensor]:
        """Takes the masters' gradients, summed over all ranks. The next backward pass starts from none."""
        masters = self.masters
        with comm_stats.passes(self.mesh.device):
            summed = {(name, _replica_group(name)) for name in self.grad_reducer.finish()}
        taken = (item for store in self._stores for item in self.trainable(store.take_gradients()).items())
        gradients = {name: torch.zeros_like(masters[name]) if grad is None else grad for name, grad in taken}
        for kind in _REPLICA_GROUPS:
            names = (name for name in gradients if kind in self._replicated_in[name] and (name, kind) not in summed)
            shared = (gradients[name] for name in names if gradients[name].numel())
            with comm_stats.passes(self.mesh.device):
                getattr(self.mesh, kind).all_reduce_each(shared)
        return gradients

    def discard_gradients(self) -> None:
        """Forgets this rank's gradients, with no collective."""
        for store in self._stores:
            store.take_gradients()

    def owned(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that this rank owns, so that replicated ones count once. Replicas take turns by layer."""

        def owns(name: str) -> bool:
            turn = int(name.split(".")[1]) if name.startswith("layers.") else 0
            groups = (getattr(self.mesh, kind) for kind in self._replicated_in[name])
            return all(turn % group.size == group.rank for group in groups)

        return {name: tensor for name, tensor in tensors.items() if owns(name)}

    def norm(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The L2 norm over the whole model, of tensors that are sharded as the master weights are."""
        squares = square_sum([next(iter(self.masters.values())).new_zeros(1), *self.owned(tensors).values()])
        return self.mesh.world.all_reduce(squares).sqrt().float()

    def shards(self, tensors: Mapping[str, Tensor]) -> dict[str, TensorShard]:
        """This rank's shards by canonical name, of tensors that are laid out as the master weights are."""
        return {
            part: shard
            for stage, store in zip(self.stages, self._stores, strict=True)
            for name, held in store.regions.items()
            if name in tensors
            for part, shard in shards(stage, name, tensors[name], held)
        }

    def gather_to_rank0(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each full canonical tensor in turn, on rank 0 only. Every rank must run it to its end."""
        world, mine = self.mesh.world, self.shards(self.owned(tensors))
        regions: list[dict[str, Region]] = world.all_gather_object({name: shard.region for name, shard in mine.items()})
        for name, size in self.canonical_shapes.items():
            if not any(name in held for held in regions):
                continue
            if not self.mesh.is_rank0:
                if name in mine:
                    world.send(mine[name].view.cpu().float(), 0)
            elif regions[0].get(name) == full_region(size):
                yield name, mine[name].view.cpu()
            else:
                tensor = torch.empty(size)
                for rank, region in ((rank, held[name]) for rank, held in enumerate(regions) if name in held):
                    part = world.recv(tensor.new_empty(list(map(len, region))), rank) if rank else mine[name].view
                    tensor[slices_in(region)] = part
                yield name, tensor

    def _empty_stages(self, decoding: bool) -> Iterator[tuple[Decoder, set[str]]]:
        """This rank's stages on the meta device, each with the names of its tensor-parallel parameters."""
        mesh = self.mesh
        for layers in stage_layers(self.spec, mesh.dims.stages)[mesh.pp_group.rank :: mesh.pp_group.size]:
            with torch.device("meta"):
                stage = Decoder(self.spec, layers)
                if mesh.ep_group.size > 1:
                    apply_ep(stage, mesh.ep_group)
                add_adapters(stage, self.lora, mesh.device)
                split = apply_tp(stage, mesh.tp_group, decoding) if mesh.tp_group.size > 1 else set()
            yield stage, split


def _replica_group(name: str) -> str:
    """The name of the mesh's data-parallel replica group for a parameter."""
    return "expert_replica_group" if ".experts." in name else "replica_group"


def square_sum(tensors: list[Tensor]) -> Tensor:
    """The sum of squares, in fp64. It goes row by row, as torch's CPU norm of a large tensor loses its third digit."""
    rows = [torch.linalg.vector_norm(tensor.detach(), dim=-1).flatten() for tensor in tensors]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64).square()
