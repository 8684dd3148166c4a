"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from drivetrain.model.families import qwen2_moe
from drivetrain.model.families.family import Config, Family, attention, common_window
from drivetrain.model.layer_specs import LayerSpec


def layer(config: Config, index: int) -> LayerSpec:
    bias, window = config["attention_bias"], common_window(config, config.get("sliding_window"))
    mixer = attention(config, window=window, qk_norm=True, qkv_bias=bias, out_bias=bias)
    return LayerSpec(mixer, qwen2_moe.mlp(config, index))


FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", layer, keys={"num_experts": "num_local_experts"})
