"""Qwen2 and Qwen2.5: biased queries, keys and values."""

from drivetrain.model.families.family import Config, Family, attention, layer_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec


def layer(config: Config, index: int) -> LayerSpec:
    mixer = attention(config, window=layer_window(config, index), qkv_bias=True)
    return LayerSpec(mixer, MlpSpec(config["intermediate_size"]))


FAMILY = Family("qwen2", "Qwen2ForCausalLM", layer)
