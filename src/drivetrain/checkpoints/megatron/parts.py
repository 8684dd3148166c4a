"""Where each canonical tensor lies among Megatron's, for reading and for writing."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.sharded_tensor import EMBEDDING
from drivetrain.model.canonical import canonical_roles, canonical_shapes
from drivetrain.model.families.family import replaced
from drivetrain.model.layer_specs import AttentionSpec
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec

HEAD = "output_layer.weight"
DELTA_PARTS = {"q": "query", "k": "key", "v": "value", "z": "z", "b": "beta", "a": "alpha"}

# From a canonical name to the standard name of the tensor that holds it.
_NAMES = {
    r"^model\.embed_tokens\.weight": EMBEDDING,
    r"^model\.embed_positions\.": "embedding.position_embeddings.",
    r"^lm_head\.weight": HEAD,
    r"^model\.norm\.": "decoder.final_layernorm.",
    r"^model\.": "decoder.",
    r"\.[qkv]_proj": ".linear_qkv",
    r"\.o_proj": ".linear_proj",
    r"\.(q|k)_norm": r".\1_layernorm",
    r"\.sinks": ".core_attention.softmax_offset",
    r"\.(q|kv)_a_proj\w*": r".linear_\1_down_proj",
    r"\.(q|kv)_b_proj": r".linear_\1_up_proj",
    r"\.(q|kv)_a_layernorm": r".\1_layernorm",
    **{rf"\.in_proj_{ours}\.weight": f".in_proj.weight.{theirs}" for ours, theirs in DELTA_PARTS.items()},
    r"linear_attn\.norm": "linear_attn.out_norm",
    r"self_attn|linear_attn": "self_attention",
    r"post_attention_layernorm": "pre_mlp_layernorm",
    r"mlp\.gate\.": "mlp.router.",
    r"e_score_correction_bias": "expert_bias",
    r"shared_expert_gate\.weight": "shared_experts.gate_weight",
    r"shared_expert\.": "shared_experts.",
    r"\.(gate|up)_proj": ".linear_fc1",
    r"\.down_proj": ".linear_fc2",
}


@dataclass(frozen=True)
class Part:
    """A canonical tensor's place in one of Megatron's."""

    stored: str
    stored_size: tuple[int, ...]
    size: tuple[int, ...]
    rows: range | None = None  # of the stored tensor, if it is just those
    select: Callable[[Tensor], Tensor] = lambda stored: stored
    """Otherwise a view of its values in their order, in any shape."""
    paired: tuple[int, int] | None = None  # a head's width, and its first channels, of which rope pairs neighbours
    offset: int = 0  # what Megatron's values lack, as a norm's may be kept around zero

    def read(self, stored: Tensor) -> Tensor:
        """The canonical tensor without its offset, from the stored one or its `rows`."""
        return self._reordered(self.select(stored).reshape(self.size), (-1, 2))

    def write(self, stored: Tensor, tensor: Tensor) -> None:
        """Puts the canonical tensor into the stored one."""
        target = self.select(stored[self.rows.start : self.rows.stop] if self.rows else stored)
        tensor = tensor.float() - self.offset if self.offset else tensor
        target.copy_(self._reordered(tensor, (2, -1)).reshape(target.shape))

    def _reordered(self, tensor: Tensor, pairs: tuple[int, int]) -> Tensor:
        if not self.paired:
            return tensor
        heads = tensor.unflatten(0, (-1, self.paired[0])).clone()
        turned = heads[:, : self.paired[1]]
        turned.copy_(turned.unflatten(1, pairs).transpose(1, 2).flatten(1, 2).clone())
        return heads.flatten(0, 1)


def parts_of(spec: ModelSpec, args: Arguments) -> dict[str, Part]:
    """Each canonical tensor's place in a checkpoint with these arguments."""
    roles, parts = canonical_roles(spec), {}
    for name, size in canonical_shapes(spec).items():
        stored, module, attention = replaced(name, _NAMES), name.split(".")[-2], spec.attention
        if ".linear_qkv." in stored and not isinstance(attention, AttentionSpec):
            parts[name] = Part(stored.replace("linear_qkv", "linear_q_proj"), size, size)
        elif ".linear_qkv." in stored and isinstance(attention, AttentionSpec):
            parts[name] = _of_attention(stored, size, module, attention, args.rotary_interleaved)
        elif module in ("gate_proj", "up_proj") and name.replace("up_proj", "gate_proj") in roles:
            first = size[0] * (module == "up_proj")
            parts[name] = Part(stored, (2 * size[0], *size[1:]), size, range(first, first + size[0]))
        elif re.search(r"norm\.weight$", name):
            paired = args.rotary_interleaved and module in ("q_norm", "k_norm")
            offset = args.layernorm_zero_centered_gamma - (roles[name] is Role.OFFSET)
            parts[name] = Part(
                stored, size, size, paired=(size[0], attention.rotary_dim) if paired else None, offset=offset
            )
        else:
            parts[name] = Part(stored, size, size)
    return parts


def _of_attention(stored: str, size: tuple[int, ...], module: str, spec: AttentionSpec, interleaved: bool) -> Part:
    """A part of `linear_qkv`, which has for each group in turn its queries, any gates, its key and its value."""
    group, kinds = spec.num_heads // spec.num_kv_heads, 1 + spec.output_gate

    def select(fused: Tensor) -> Tensor:
        heads = fused.unflatten(0, (spec.num_kv_heads, -1, spec.head_dim))
        if module == "q_proj":
            return heads[:, :-2].unflatten(1, (kinds, group)).transpose(1, 2)
        return heads[:, -2 if module == "k_proj" else -1]

    rows, width = spec.num_kv_heads * (kinds * group + 2) * spec.head_dim, spec.head_dim
    paired = (
        (width * (kinds if module == "q_proj" else 1), spec.rotary_dim) if interleaved and module != "v_proj" else None
    )
    return Part(stored, (rows, *size[1:]), size, select=select, paired=paired)
