"""The values of a model's tensors as training starts."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drivetrain.checkpoints.hf import StoredWeights
from drivetrain.checkpoints.peft.weights import AdapterWeights
from drivetrain.kernels.quantization import dequantize, quantize
from drivetrain.model.canonical import canonical_roles, canonical_shapes, initial_value, transformers_names
from drivetrain.model.lora import is_adapter
from drivetrain.model.names import EMBEDDING, HEAD, MTP_PREFIX, SCORE, VISION
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build


@dataclass
class InitialWeights:
    """Stored weights with any adapters merged in and rows for added tokens, and random ones where none are stored."""

    spec: ModelSpec
    stored: StoredWeights | None
    adapters: list[AdapterWeights]
    new_tokens: slice | None
    seed: int
    pretrains: bool
    device: torch.device  # where matrices are quantised, so that an export's codes are those of training

    def read(self, name: str, size: tuple[int, ...]) -> Tensor:
        """The canonical tensor of that name and size."""
        if self.stored is None or is_adapter(name) or name.startswith(MTP_PREFIX):
            return self._rounded(name, self._random(name, size))
        tensor = self.merged(name, self.unmerged(name))
        if tensor.shape != size:  # such as a head's bias, once the vocabulary has grown
            tensor = torch.cat([tensor.float(), tensor.float().mean(0).expand(size[0] - len(tensor), *size[1:])])
        return tensor

    def unmerged(self, name: str) -> Tensor:
        """A tensor without any adapter's factors."""
        is_table = name in (EMBEDDING, HEAD)
        if self.stored is None:
            name = EMBEDDING if is_table and self.spec.tied_embeddings else name
            return self._rounded(name, self._random(name, canonical_shapes(self.spec)[name]))
        if name == SCORE and not self.stored.spec.num_labels:
            tensor = self._random(name, canonical_shapes(self.spec)[name])
        else:
            tensor = self.stored.read(EMBEDDING if is_table and self.stored.spec.tied_embeddings else name)
            tensor = self._rounded(name, tensor)
        if is_table and (missing := self.spec.vocab_size - len(tensor)) > 0:
            tensor = torch.cat([tensor.float(), tensor.float().mean(0).expand(missing, -1)])
        for changes in self.adapters:
            tensor = changes.replaced(name, tensor)
        if is_table and (new := self.new_tokens):
            tensor = tensor.to(torch.float32, copy=True)
            merged = self.merged(name, tensor)
            from_factors = merged[new] - tensor[new]  # an adapter on the head reaches spare rows too
            tensor[new] = merged[: new.start].mean(0) - from_factors
        return tensor

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor with all adapters' low-rank terms merged in."""
        for changes in self.adapters:
            tensor = changes.merged(name, tensor)
        return tensor

    def stored_matrix(self, name: str, size: tuple[int, ...]) -> Tensor:
        """One of the layers' matrices, before it is quantised and without any adapter."""
        return (
            self._random(name, size) if self.stored is None or name.startswith(MTP_PREFIX) else self.stored.read(name)
        )

    def factors(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """A and B of each adapter that has some for a matrix."""
        return [changes.factors[name] for changes in self.adapters if name in changes.factors]

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with the values that it has once it is quantised, if it is one of those."""
        if not (self.spec.quantize and name in self.spec.quantize.matrices):
            return tensor
        return dequantize(*quantize(tensor.to(self.device), self.spec.quantize.scheme)).cpu()

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return {} if self.spec.transformers else canonical_roles(self.spec)

    def _random(self, name: str, size: tuple[int, ...]) -> Tensor:
        """A tensor's random initial value. Pretraining scales the output projections by depth, as Megatron does."""
        if name.startswith(VISION) or (self.spec.transformers and not is_adapter(name)):
            own = transformers_names(self.spec)[name][0]
            if (drawn := build.random_tensor(build.current_config(self.spec), own, self.seed)) is not None:
                return drawn
        vector = Role.OFFSET if name.endswith(".bias") else Role.SCALE
        role = self._roles.get(name, vector if len(size) == 1 else Role.MATRIX)
        shrunk = self.pretrains and role is Role.OUTPUT
        std = self.spec.init_std / math.sqrt(2 * self.spec.num_layers if shrunk else 1)
        return initial_value(name, size, role, std, self.seed)
