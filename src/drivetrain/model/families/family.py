"""A family of models as data: how its config gives each layer, and how its files name each tensor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from drivetrain.errors import InputError
from drivetrain.model.layer_specs import AttentionSpec, LayerSpec

Config = dict[str, Any]


class Unsupported(InputError):
    """Our decoder cannot run this model. The message names the part of its config that rules it out."""


@dataclass(frozen=True)
class Family:
    """A family that our decoder runs. Each module of this package that has a `FAMILY` adds one."""

    model_type: str
    architecture: str  # its class in transformers
    layer: Callable[[Config, int], LayerSpec]
    """From a config with all of transformers' defaults, and a layer's index."""
    norm: Literal["rms", "centered", "layer"] = "rms"
    learned_positions: bool = False  # in place of rope
    shared_expert: Literal["gated", "ungated"] | None = None  # what transformers builds beside the routed experts
    partial_rope: bool = False  # whether it heeds `partial_rotary_factor`

    keys: Mapping[str, str] = field(default_factory=dict)
    """Its own spellings of Llama's keys in a config."""
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Further keys that change the arithmetic, with the values that `layer` assumes."""
    derived: tuple[str, ...] = ()
    """Keys that transformers works out from the sizes, so that they are dropped when those change."""
    ships_code: bool = False
    """Whether its publisher's folders have code (`auto_map`) that does what transformers' class does."""

    names: Mapping[str, str] = field(default_factory=dict)
    """Replacements of regular expressions, which in turn make a canonical name into that of its files.

    Tensors that end up with one name are stored as one: stacked if they differ by expert, and otherwise by rows.
    """
    transposed: str | None = None  # the stored matrices that are [inputs, outputs]
    interleaved: str | None = None  # those whose parts take turns row by row
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Replacements that make the names in other files into the usual ones."""
    peft_stacks: bool = False  # whether PEFT takes its experts' adapters only in stacks
    ignored: str | None = None  # stored tensors that mean nothing
    unused: str | None = None
    """Stored tensors that are neither loaded nor lost. `{layers}` matches the numbers of the unused layers."""

    def stored_name(self, name: str) -> str:
        """A canonical name as its files have it."""
        return replaced(name, self.names)


def replaced(name: str, replacements: Mapping[str, str]) -> str:
    for pattern, spelling in replacements.items():
        name = re.sub(pattern, spelling, name)
    return name


def attention(config: Config, **options: Any) -> AttentionSpec:
    """Attention with the config's sizes, and these further fields."""
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    spec = AttentionSpec(heads, config["num_key_value_heads"], head_dim, **options)
    if spec.num_heads % spec.num_kv_heads or spec.rotary_dim % 2:
        raise Unsupported(f"{spec.num_heads} heads of size {spec.head_dim} over {spec.num_kv_heads} key-value heads")
    return spec


def layer_window(config: Config, index: int) -> int | None:
    """A layer's sliding window, in a family whose `layer_types` say which layers have one."""
    if (kind := config["layer_types"][index]) not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"the layer type {kind!r} in a {config['model_type']} model")
    return config.get("sliding_window") or None if kind == "sliding_attention" else None


def common_window(config: Config, window: int | None) -> int | None:
    """The window of a family that has it in all layers alike. Any `layer_types` must agree."""
    kinds = set(config.get("layer_types") or ())
    if kinds - {"sliding_attention"} if window else kinds - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"layer_types = {sorted(kinds)} in a {config['model_type']} model")
    return window or None
