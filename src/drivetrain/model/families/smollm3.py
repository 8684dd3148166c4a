"""SmolLM3: Llama with no rope in every fourth layer."""

from drivetrain.model.families.family import Config, Family, Unsupported, attention, layer_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec


def layer(config: Config, index: int) -> LayerSpec:
    bias, window = config["attention_bias"], layer_window(config, index)
    if window and not config["use_sliding_window"]:  # transformers' attention functions differ on this
        raise Unsupported("sliding layers without use_sliding_window")
    rotary = 1 if config["no_rope_layers"][index] else 0  # despite its name, the list has 1 where there is rope
    mixer = attention(config, window=window, rotary=rotary, qkv_bias=bias, out_bias=bias)
    return LayerSpec(mixer, MlpSpec(config["intermediate_size"], config["mlp_bias"]))


FAMILY = Family("smollm3", "SmolLM3ForCausalLM", layer, derived=("no_rope_layers",))
