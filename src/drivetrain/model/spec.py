"""An architecture as values: all that our decoder is built from, and what a transformers model declares of itself."""

from dataclasses import dataclass
from typing import Any

from drivetrain.config.vision import VisionConfig
from drivetrain.data.example import Example

PACKED = "drivetrain"
"""The name under which transformers knows our attention."""


@dataclass(frozen=True)
class MoeSpec:
    """The architecture of a model's MoE layers."""

    layers: frozenset[int]  # the others are dense
    num_experts: int
    top_k: int  # experts per token
    intermediate_size: int
    renormalize: bool  # whether the active experts' weights are scaled to add up to one
    shared_intermediate_size: int = 0
    shared_gate: bool = False


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower, which transformers runs, and how its features enter the language model."""

    settings: VisionConfig
    placeholder: int  # the id of the tokens that an image's features replace
    parameters: int
    trained: int  # parameters
    macs_per_value: float  # of the tower's input
    activations_per_value: float  # values that all its layers leave for a backward pass
    mrope: bool  # whether an image's tokens are placed by row and column
    deepstack: int = 0  # the first layers, to whose outputs further features are added
    bidirectional: bool = False  # whether an image's tokens see each other
    checked: bool = False


@dataclass(frozen=True)
class BlockCost:
    """The cost of a transformers model's average block, counted from its modules."""

    parameters: float
    active: float  # the parameters that a token meets
    largest: float  # parameters in one tensor
    activations: float  # values that a token leaves for the backward pass
    adaptable: dict[str, float]  # the inputs plus the outputs of the matrices that LoRA can adapt, by their last name
    outside: float  # the whole model's parameters that are in no block, besides the embedding and the head


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or without a cap `scale * x`."""

    scale: float = 1
    cap: float | None = None


@dataclass(frozen=True)
class TransformersSpec:
    """How transformers' own code runs a language model. It starts on the plain path; a check opens the fast ones."""

    reason: str  # why our decoder does not run it
    block: BlockCost
    has_experts: bool
    rope_switch: int | None  # beyond this length, rope's frequencies depend on the sequence's length
    checked: bool = False
    attention: str = "eager"  # as transformers names it; with any but ours, sequences are padded rows
    shares_prefixes: bool = False
    logits: LogitTransform | None = None  # None if only the model's own forward pass gives the right ones
    kv_cache: bool = False  # whether our KV caches can serve it


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture: its sizes and options, without weights."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included
    rope: dict[str, Any]  # as transformers' `rope_parameters`
    context_length: int
    norm_eps: float
    init_std: float
    tied_embeddings: bool
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    padding_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    moe: MoeSpec | None = None
    mtp_depth: int = 0  # extra layers like the last, each of which predicts one token further
    trained_ids: tuple[int, ...] = ()  # the tokens whose rows of the embedding and head are trained beside any adapters
    mrope_axes: tuple[int, ...] = ()  # for each of rope's frequencies, whether it follows time, the row or the column
    config: dict[str, Any] | None = None  # the whole `config.json`, if transformers builds the model or its tower
    transformers: TransformersSpec | None = None  # None for our decoder
    vision: VisionSpec | None = None
    frozen: frozenset[str] = frozenset()  # the canonical tensors that are never trained: buffers, and a frozen tower

    @property
    def packs(self) -> bool:
        """Whether sequences can lie end to end in a microbatch."""
        return self.transformers is None or self.transformers.attention == PACKED

    @property
    def shares_up_to(self) -> int | None:
        """The longest sequence that may share a prefix, or None for any."""
        if self.transformers is None:
            return None
        return self.transformers.rope_switch if self.transformers.shares_prefixes else 0

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def layer_macs(self) -> float:
        """Multiply-adds in an average layer's matrices, for one token."""
        if self.transformers:
            return self.transformers.block.active
        inner: float = self.intermediate_size
        if moe := self.moe:
            active = moe.top_k * moe.intermediate_size + moe.shared_intermediate_size
            inner += (active - inner) * len(moe.layers) / self.num_layers
        return self.hidden_size * (2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * inner)

    def tower_macs(self, example: Example) -> float:
        """Multiply-adds in the tower for an example's images, as a share of a step that also has a backward pass."""
        if not (self.vision and example.images):
            return 0
        share = 1 if self.vision.settings.train == "all" else 1 / 3
        return share * self.vision.macs_per_value * sum(placed.values for placed in example.images)

    def forward_macs(self, tokens: int, targets: int) -> float:
        """Multiply-adds in the forward pass over one sequence."""
        windows = self.sliding_windows + self.sliding_windows[-1:] * self.mtp_depth
        seen = sum(min(tokens / 2, window or tokens) for window in windows)
        per_token = (self.num_layers + self.mtp_depth) * self.layer_macs + 2 * self.num_heads * self.head_dim * seen
        per_token += self.mtp_depth * 2 * self.hidden_size**2
        return tokens * per_token + (1 + self.mtp_depth) * targets * self.hidden_size * self.vocab_size
