"""GLM-4.5: DeepSeek-V3's experts, and grouped-query attention with rope on half of each head."""

from dataclasses import replace

from drivetrain.model.families import deepseek_v3
from drivetrain.model.families.family import Config, attention
from drivetrain.model.layer_specs import LayerSpec


def layer(config: Config, index: int) -> LayerSpec:
    rotary = config["rope_parameters"].get("partial_rotary_factor", 1)
    mixer = attention(config, rotary=rotary, qk_norm=config["use_qk_norm"], qkv_bias=config["attention_bias"])
    return LayerSpec(mixer, deepseek_v3.mlp(config, index))


FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    layer=layer,
    partial_rope=True,
    derived=(),
    ships_code=False,
)
