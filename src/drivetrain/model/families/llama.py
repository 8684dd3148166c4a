"""Llama."""

from drivetrain.model.families.family import Config, Family, attention, common_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec


def layer(config: Config, index: int) -> LayerSpec:
    bias = config["attention_bias"]
    mixer = attention(config, window=common_window(config, None), qkv_bias=bias, out_bias=bias)
    return LayerSpec(mixer, MlpSpec(config["intermediate_size"], config["mlp_bias"]))


FAMILY = Family("llama", "LlamaForCausalLM", layer)
