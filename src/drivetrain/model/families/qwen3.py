"""Qwen3: a norm on each head's queries and keys."""

from drivetrain.model.families.family import Config, Family, attention, layer_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec


def layer(config: Config, index: int) -> LayerSpec:
    bias = config["attention_bias"]
    mixer = attention(config, window=layer_window(config, index), qk_norm=True, qkv_bias=bias, out_bias=bias)
    return LayerSpec(mixer, MlpSpec(config["intermediate_size"]))


FAMILY = Family("qwen3", "Qwen3ForCausalLM", layer)
