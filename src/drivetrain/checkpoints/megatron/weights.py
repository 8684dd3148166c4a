"""Megatron's fused tensors as canonical ones."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from drivetrain.checkpoints.hf import is_stored_doubled
from drivetrain.checkpoints.megatron import architecture
from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.parts import HEAD, parts_of
from drivetrain.checkpoints.megatron.sharded_tensor import EMBEDDING, ShardedTensor
from drivetrain.errors import InputError
from drivetrain.model.spec import ModelSpec

MTP_PREFIX = "mtp."


class MegatronWeights:
    """A Megatron checkpoint's weights. It accounts for every tensor from the index, before any is read."""

    def __init__(self, tensors: dict[str, ShardedTensor], args: Arguments, family: str, spec: ModelSpec) -> None:
        """The shape may leave out the last rows of the vocabulary."""
        self.tensors, self.args, self.family, self.spec = tensors, args, family, spec
        self.parts = parts_of(replace(spec, vocab_size=tensors[EMBEDDING].size[0]), args)
        # A family may insist on biases that the model lacks, and gets zeros.
        zeros = [] if args.moe_router_enable_expert_bias else ["expert_bias"]
        if not args.add_bias_linear:
            zeros.append("linear_proj.bias" if architecture.has_qkv_bias(args, tensors) else ".bias")
        needed = {part.stored: part for part in self.parts.values() if not part.stored.endswith(tuple(zeros))}
        for place, part in needed.items():
            if place not in tensors:
                raise InputError(f"it lacks {place}")
            if (size := tensors[place].size) != (expected := part.stored_size):
                raise InputError(f"{place} has the shape {list(size)}, but its arguments imply {list(expected)}")
            tensors[place].check(place)
        for place in sorted(tensors.keys() - needed.keys()):
            self._check_spare(place)

    def read(self, name: str) -> Tensor:
        """A canonical tensor: unfused, with rope's channels in Hugging Face's order, and without padded rows."""
        tensor, offset = self.like(name, lambda place, rows: self.tensors[place].read(rows)), self.parts[name].offset
        return tensor.float() + offset if offset else tensor

    def like(self, name: str, read: Callable[[str, range | None], Tensor]) -> Tensor:
        """A canonical tensor's share of what is stored as the weights are. `read` gives some or all rows of that."""
        part = self.parts[name]
        if part.stored not in self.tensors:
            return torch.zeros(part.size)
        tensor = part.read(read(part.stored, part.rows))
        return tensor[: self.spec.vocab_size] if part.stored in (EMBEDDING, HEAD) else tensor

    def dtype(self, name: str) -> torch.dtype:
        """A type that holds the tensor exactly."""
        part = self.parts[name]
        return torch.float32 if part.offset else self.tensors.get(part.stored, self.tensors[EMBEDDING]).dtype

    def stored_factor(self, name: str) -> int:
        """The factor by which a conversion would store the tensor scaled, as adapters are written for that."""
        return 2 if is_stored_doubled(name, self.spec) else 1

    def fingerprint(self) -> str:
        """A digest of the tensors and not of the files, which also hold the optimizer's state."""
        digest = hashlib.sha256()
        for name in self.parts:
            digest.update(self.read(name).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _check_spare(self, place: str) -> None:
        """Refuses a stored tensor that the model does not use, unless it changes nothing."""
        if place == HEAD:  # a pipeline's last stage has a copy of a tied embedding
            self.tensors[place].check(place)
            if not torch.equal(self.tensors[place].read(), self.tensors[EMBEDDING].read()):
                raise InputError(f"its arguments tie {place} to the embedding, but the two differ")
        elif not place.startswith(MTP_PREFIX) and not place.endswith(("inv_freq", "local_tokens_per_expert")):
            raise InputError(f"it holds {place}, which has no place in a {self.family} model")
