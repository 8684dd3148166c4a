"""An architecture as values: all that our decoder is built from, and what a transformers model declares of itself."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from drivetrain.config.vision import VisionConfig
from drivetrain.data.example import Example
from drivetrain.model.layer_specs import AttentionSpec, DeltaNetSpec, LatentAttentionSpec, LayerSpec, MoeSpec, NormSpec

PACKED = "drivetrain"
"""The name under which transformers knows our attention."""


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
    adaptable: dict[str, float] = field(hash=False)  # inputs plus outputs of the matrices for LoRA, by their last name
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
class Quantization:
    """Which of a model's matrices are rounded, and to what."""

    scheme: str
    matrices: frozenset[str] = frozenset()  # canonical names, known once the weights' files have been opened
    adapter_rank: int = 0  # that of the earlier adapters, which stay beside the rounded matrices


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture: its sizes and options, without weights."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    rope: dict[str, Any] = field(hash=False)  # as transformers' `rope_parameters`, or empty
    context_length: int
    init_std: float
    tied_embeddings: bool
    norm: NormSpec = field(default_factory=NormSpec)
    num_labels: int = 0  # the outputs of a classifier's score head, which it has in the place of the LM head
    family: str = "llama"  # the one whose names our decoder's tensors have in files
    learned_positions: bool = False  # whether it has an embedding for each position
    dropout: float = 0  # of the embeddings, and of what each mixer and MLP adds
    attention_dropout: float = 0
    padding_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    mtp_depth: int = 0  # extra layers like the last, each of which predicts one token further
    unused_layers: int = 0  # those for the same that its files may have after its own, and that are not loaded
    trained_ids: tuple[int, ...] = ()  # the tokens whose rows of the embedding and head are trained beside any adapters
    mrope_axes: tuple[int, ...] = ()  # for each of rope's frequencies, whether it follows time, the row or the column
    config: dict[str, Any] | None = field(default=None, hash=False)  # `config.json`, if transformers builds any of it
    transformers: TransformersSpec | None = None  # None for our decoder
    vision: VisionSpec | None = None
    frozen: frozenset[str] = frozenset()  # the canonical tensors that are never trained: buffers, and a frozen tower
    quantize: Quantization | None = None  # how it is held while its matrices are frozen
    qat: Quantization | None = None  # what it is trained through, and exported in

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
        return len(self.layers)

    @cached_property
    def layer_counts(self) -> Counter[LayerSpec]:
        """How many layers it has of each kind."""
        return Counter(self.layers)

    @cached_property
    def attention(self) -> AttentionSpec | LatentAttentionSpec:
        """The first attention layer, whose sizes the others share. Without any, one with a single head."""
        mixers = (layer.mixer for layer in self.layers if not isinstance(layer.mixer, DeltaNetSpec))
        return next(mixers, AttentionSpec(1, 1, 8, rotary=0))

    @cached_property
    def deltanet(self) -> DeltaNetSpec | None:
        """Its DeltaNet layers, which are all alike."""
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)), None)

    @cached_property
    def moe(self) -> MoeSpec | None:
        """Its MoE layers, which are all alike."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)), None)

    @cached_property
    def rotary_dim(self) -> int:
        """The channels of a head that rope turns, in the layers that have it."""
        return max(0 if isinstance(each.mixer, DeltaNetSpec) else each.mixer.rotary_dim for each in self.layer_counts)

    @cached_property
    def sliding_windows(self) -> tuple[int | None, ...]:
        """For each layer, how many tokens a token sees, itself included."""
        return tuple(layer.mixer.window for layer in self.layers)

    @cached_property
    def layer_macs(self) -> float:
        """Multiply-adds in an average layer's matrices, for one token."""
        if self.transformers:
            return self.transformers.block.active
        return sum(count * layer.macs(self.hidden_size) for layer, count in self.layer_counts.items()) / self.num_layers

    def mixing_macs(self, tokens: float) -> float:
        """Multiply-adds between tokens in an average layer, for one token of a sequence of that length."""
        total = 0.0
        for layer, count in self.layer_counts.items():
            if isinstance(mixer := layer.mixer, DeltaNetSpec):
                total += count * 4 * mixer.num_heads * mixer.head_dim * mixer.value_dim
            else:
                total += count * 2 * mixer.num_heads * mixer.head_dim * min(tokens / 2, mixer.window or tokens)
        return total / self.num_layers

    @property
    def tower_macs_per_value(self) -> float:
        """Multiply-adds in the tower for one input value, as a share of a step that also has a backward pass."""
        if not self.vision:
            return 0
        return (1 if self.vision.settings.train == "all" else 1 / 3) * self.vision.macs_per_value

    def tower_macs(self, example: Example) -> float:
        """Those multiply-adds for an example's images."""
        return self.tower_macs_per_value * sum(placed.values for placed in example.images) if self.vision else 0

    def forward_macs(self, tokens: int, targets: int) -> float:
        """Multiply-adds in the forward pass over one sequence."""
        per_token = (self.num_layers + self.mtp_depth) * (self.layer_macs + self.mixing_macs(tokens))
        per_token += self.mtp_depth * 2 * self.hidden_size**2
        return tokens * per_token + (1 + self.mtp_depth) * targets * self.head_size

    @property
    def head_size(self) -> int:
        """The parameters in its head."""
        return self.hidden_size * (self.num_labels or self.vocab_size)
