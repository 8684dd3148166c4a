"""A layer as values: its token mixer and its MLP, each of which declares its own cost."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Matrix(NamedTuple):
    """The sizes of a linear layer."""

    inputs: float
    outputs: float


class MixerCost(NamedTuple):
    """A token mixer's sizes on the tensor-parallel rank that has the most of it. Widths count a token's values."""

    matrices: dict[str, Matrix]  # by canonical name within the layer
    queries: float
    keys: float
    cached: float  # what decoding keeps of each token
    state: float = 0  # the values in fp32 that decoding keeps of each reply
    saved: float = 0  # what a backward pass needs beyond what plain attention's does


@dataclass(frozen=True)
class NormSpec:
    """The norms of a model. A `centered` RMSNorm scales by one plus its weight."""

    eps: float = 1e-6
    kind: Literal["rms", "centered", "layer"] = "rms"


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # how many tokens a token sees, itself included
    rotary: float = 1  # the share of a head's channels that rope turns
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    output_gate: bool = False  # each head's rows of `q_proj` are followed by those of a gate on its output
    sinks: bool = False  # a learned logit for each head, which takes a share of the softmax

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary)

    def cost(self, hidden_size: int, tp: int = 1) -> MixerCost:
        queries, keys = (heads * self.head_dim for heads in most_heads_on_a_rank(self.num_heads, self.num_kv_heads, tp))
        key_rows = keys * min(1, self.num_kv_heads / tp)
        matrices = {
            "self_attn.q_proj": Matrix(hidden_size, queries * (1 + self.output_gate)),
            "self_attn.k_proj": Matrix(hidden_size, key_rows),
            "self_attn.v_proj": Matrix(hidden_size, key_rows),
            "self_attn.o_proj": Matrix(queries, hidden_size),
        }
        saved = (queries + 2 * keys) * self.qk_norm + 3 * queries * self.output_gate
        return MixerCost(matrices, queries, keys, 2 * keys, saved=saved)


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Multi-head latent attention: keys and values come from one narrow vector for each token."""

    num_heads: int
    query_rank: int | None  # without one, queries have a plain projection
    kv_rank: int
    nope_dim: int  # a key's channels that rope leaves alone
    rotary_dim: int  # its others, which all heads share
    value_dim: int
    scale: float  # of the scores
    interleaved: bool = True  # whether rope pairs neighbouring channels
    bias: bool = False

    window = None
    qk_norm = sinks = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_heads

    @property
    def head_dim(self) -> int:
        """The width to which queries, keys and values are padded, as attention kernels want them alike."""
        return max(self.nope_dim + self.rotary_dim, self.value_dim)

    def cost(self, hidden_size: int, tp: int = 1) -> MixerCost:
        heads, latent = math.ceil(self.num_heads / tp), self.kv_rank + self.rotary_dim
        queries = heads * (self.nope_dim + self.rotary_dim)
        matrices = {"self_attn.q_proj": Matrix(hidden_size, queries)}
        if self.query_rank:
            matrices = {
                "self_attn.q_a_proj": Matrix(hidden_size, self.query_rank),
                "self_attn.q_b_proj": Matrix(self.query_rank, queries),
            }
        matrices |= {
            "self_attn.kv_a_proj_with_mqa": Matrix(hidden_size, latent),
            "self_attn.kv_b_proj": Matrix(self.kv_rank, heads * (self.nope_dim + self.value_dim)),
            "self_attn.o_proj": Matrix(heads * self.value_dim, hidden_size),
        }
        width = heads * self.head_dim
        return MixerCost(matrices, width, width, latent, saved=2 * (latent + (self.query_rank or 0)))


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short causal convolution, and then a decaying state for each value head."""

    num_heads: int  # of values
    num_kv_heads: int  # of queries and keys
    head_dim: int  # of queries and keys
    value_dim: int
    kernel_size: int

    window = None

    def cost(self, hidden_size: int, tp: int = 1) -> MixerCost:
        heads, key_heads = most_heads_on_a_rank(self.num_heads, self.num_kv_heads, tp)
        values, keys = heads * self.value_dim, key_heads * self.head_dim
        key_rows, channels = keys * min(1, self.num_kv_heads / tp), 2 * keys + values
        outputs = {"q": key_rows, "k": key_rows, "v": values, "z": values, "b": heads, "a": heads}
        matrices = {f"linear_attn.in_proj_{part}": Matrix(hidden_size, size) for part, size in outputs.items()}
        matrices["linear_attn.out_proj"] = Matrix(values, hidden_size)
        state = values * self.head_dim + (self.kernel_size - 1) * channels
        return MixerCost(matrices, values, keys, 0, state, saved=3 * channels + 4 * values)


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaNetSpec


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP. Only SwiGLU has a gate."""

    intermediate_size: int
    bias: bool = False
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"

    def matrices(self, hidden_size: int, tp: int = 1, prefix: str = "mlp") -> dict[str, Matrix]:
        """Its linear layers on a tensor-parallel rank, by canonical name within the layer."""
        inner, parts = self.intermediate_size / tp, ("gate", "up") if self.activation == "swiglu" else ("up",)
        first = {f"{prefix}.{part}_proj": Matrix(hidden_size, inner) for part in parts}
        return first | {f"{prefix}.down_proj": Matrix(inner, hidden_size)}


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of SwiGLU experts, with its router and any shared expert."""

    num_experts: int
    top_k: int  # experts per token
    intermediate_size: int
    renormalize: bool  # whether the active experts' weights are scaled to add up to one
    shared_intermediate_size: int = 0
    shared_gate: bool = False
    sigmoid: bool = False  # scores are sigmoids in fp32, and an expert bias is added to them for the choice alone
    groups: int = 1  # of experts, which are ranked by their two best scores
    top_groups: int = 1  # those from which a token may choose
    scale: float = 1  # of the experts' weights
    bias: bool = False  # in the router and the experts
    clamp: tuple[float, float] | None = None  # gpt-oss's SwiGLU: the slope of its sigmoid, and its inputs' limit

    def matrices(self, hidden_size: int, tp: int = 1) -> dict[str, Matrix]:
        """The linear layers of any shared expert on a tensor-parallel rank."""
        size = self.shared_intermediate_size
        return MlpSpec(size).matrices(hidden_size, tp, "mlp.shared_expert") if size else {}

    def expert_matrices(self, hidden_size: int, tp: int = 1) -> dict[str, Matrix]:
        """Those of one routed expert."""
        return MlpSpec(self.intermediate_size).matrices(hidden_size, tp, "mlp.experts.0")


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm layer."""

    mixer: MixerSpec
    mlp: MlpSpec | MoeSpec

    def matrices(self, hidden_size: int, tp: int = 1) -> dict[str, Matrix]:
        """The linear layers that every token passes, besides routers, on a tensor-parallel rank."""
        return self.mixer.cost(hidden_size, tp).matrices | self.mlp.matrices(hidden_size, tp)

    def expert_matrices(self, hidden_size: int, tp: int = 1) -> dict[str, Matrix]:
        """Those of one routed expert, if it has any."""
        return self.mlp.expert_matrices(hidden_size, tp) if isinstance(self.mlp, MoeSpec) else {}

    def macs(self, hidden_size: int) -> float:
        """Multiply-adds in its matrices, for one token."""
        top_k = self.mlp.top_k if isinstance(self.mlp, MoeSpec) else 0
        return size_of(self.matrices(hidden_size)) + top_k * size_of(self.expert_matrices(hidden_size))


def size_of(matrices: dict[str, Matrix]) -> float:
    """The parameters in some matrices."""
    return sum(matrix.inputs * matrix.outputs for matrix in matrices.values())


def most_heads_on_a_rank(heads: int, kv_heads: int, tp: int) -> tuple[int, int]:
    """The most heads and key-value heads that a tensor-parallel rank has."""
    group = heads // kv_heads
    if tp > kv_heads:
        return math.ceil(group / (tp // kv_heads)), 1
    return group * math.ceil(kv_heads / tp), math.ceil(kv_heads / tp)
