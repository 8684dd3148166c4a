"""Megatron's fused tensors as canonical ones."""

import hashlib
import re
from dataclasses import replace

import torch
from torch import Tensor

from drivetrain.checkpoints.megatron import architecture
from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.sharded_tensor import ShardedTensor
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.model.spec import ModelSpec

MTP_PREFIX = "mtp."
_HEAD = "output_layer.weight"

# From a canonical name to the standard name of the tensor that holds it.
_NAMES = [
    (r"^model\.embed_tokens\.weight", architecture.EMBEDDING),
    (r"^lm_head\.weight", _HEAD),
    (r"^model\.norm\.", "decoder.final_layernorm."),
    (r"^model\.", "decoder."),
    (r"self_attn\.[qkv]_proj", "self_attention.linear_qkv"),
    (r"self_attn\.o_proj", "self_attention.linear_proj"),
    (r"self_attn\.([qk])_norm", r"self_attention.\1_layernorm"),
    (r"post_attention_layernorm", "pre_mlp_layernorm"),
    (r"mlp\.gate\.", "mlp.router."),
    (r"shared_expert_gate\.weight", "shared_experts.gate_weight"),
    (r"shared_expert\.", "shared_experts."),
    (r"(gate|up)_proj", "linear_fc1"),
    (r"down_proj", "linear_fc2"),
]


class MegatronWeights:
    """A Megatron checkpoint's weights. It accounts for every tensor from the index, before any is read."""

    def __init__(self, tensors: dict[str, ShardedTensor], args: Arguments, family: str, spec: ModelSpec) -> None:
        """The shape may leave out the last rows of the vocabulary."""
        self.tensors, self.args, self.family, self.spec = tensors, args, family, spec
        self._sizes = canonical_shapes(replace(spec, vocab_size=tensors[architecture.EMBEDDING].size[0]))
        # A family may insist on biases that the model lacks, and gets zeros.
        zeros = () if args.add_bias_linear else "o_proj.bias" if architecture.has_qkv_bias(args, tensors) else ".bias"
        self._places = {name: _megatron_name(name) for name in self._sizes if not name.endswith(zeros)}
        for name, place in self._places.items():
            if place not in tensors:
                raise InputError(f"it lacks {place}")
            if (size := tensors[place].size) != (expected := self._fused_size(name)):
                raise InputError(f"{place} has the shape {list(size)}, but its arguments imply {list(expected)}")
        for place in set(self._places.values()):
            tensors[place].check(place)
        for place in sorted(tensors.keys() - self._places.values()):
            self._check_spare(place)

    def read(self, name: str) -> Tensor:
        """A canonical tensor: unfused, with rope's channels in Hugging Face's order, and without padded rows."""
        if name not in self._places:
            return torch.zeros(self._sizes[name])
        sharded, part, rows = self.tensors[self._places[name]], name.split(".")[-2], self._sizes[name][0]
        tensor = sharded.read({"gate_proj": range(rows), "up_proj": range(rows, 2 * rows)}.get(part))
        if part in ("q_proj", "k_proj", "v_proj"):
            groups = tensor.unflatten(0, (self.spec.num_kv_heads, -1, self.spec.head_dim))
            tensor = groups[:, {"q_proj": slice(-2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}[part]]
            tensor = tensor.flatten(0, 2)
        if self.args.rotary_interleaved and part in ("q_proj", "k_proj", "q_norm", "k_norm"):
            tensor = tensor.unflatten(0, (-1, self.spec.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if self._is_centred(name):
            return tensor.float() + 1
        return tensor[: self.spec.vocab_size] if name in (EMBEDDING, HEAD) else tensor

    def dtype(self, name: str) -> torch.dtype:
        """A type that holds the tensor exactly."""
        sharded = self.tensors[self._places.get(name, architecture.EMBEDDING)]
        return torch.float32 if self._is_centred(name) else sharded.dtype

    def stored_factor(self, name: str) -> int:
        """The factor by which a conversion would store the tensor scaled, as adapters are written for that."""
        moe = self.spec.moe
        return 2 if moe and not moe.shared_gate and name.endswith("shared_expert.down_proj.weight") else 1

    def fingerprint(self) -> str:
        """A digest of the tensors and not of the files, which also hold the optimizer's state."""
        digest = hashlib.sha256()
        for name in self._sizes:
            digest.update(self.read(name).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _is_centred(self, name: str) -> bool:
        return self.args.layernorm_zero_centered_gamma and name.endswith("norm.weight")

    def _fused_size(self, name: str) -> tuple[int, ...]:
        """The shape of the fused tensor that holds a canonical one."""
        (rows, *rest), spec, part = self._sizes[name], self.spec, name.split(".")[-2]
        if part in ("q_proj", "k_proj", "v_proj"):
            return (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim, *rest
        return rows * (2 if part in ("gate_proj", "up_proj") else 1), *rest

    def _check_spare(self, place: str) -> None:
        """Refuses a stored tensor that the model does not use, unless it changes nothing."""
        if place == _HEAD:  # a pipeline's last stage has a copy of a tied embedding
            self.tensors[place].check(place)
            if not torch.equal(self.tensors[place].read(), self.tensors[architecture.EMBEDDING].read()):
                raise InputError(f"its arguments tie {place} to the embedding, but the two differ")
        elif not place.startswith(MTP_PREFIX) and not place.endswith("inv_freq"):
            raise InputError(f"it holds {place}, which has no place in a {self.family} model")


def _megatron_name(name: str) -> str:
    for pattern, spelling in _NAMES:
        name = re.sub(pattern, spelling, name)
    return name
