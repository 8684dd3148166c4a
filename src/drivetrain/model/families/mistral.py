"""Mistral: Llama with a sliding window."""

from drivetrain.model.families.family import Config, Family, attention, common_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec


def layer(config: Config, index: int) -> LayerSpec:
    mixer = attention(config, window=common_window(config, config.get("sliding_window")))
    return LayerSpec(mixer, MlpSpec(config["intermediate_size"]))


FAMILY = Family("mistral", "MistralForCausalLM", layer)
