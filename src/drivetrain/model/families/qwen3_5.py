"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from drivetrain.model.families.family import Config, Family, Unsupported, attention
from drivetrain.model.layer_specs import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec


def mixer(config: Config, index: int) -> AttentionSpec | DeltaNetSpec:
    if (kind := config["layer_types"][index]) == "full_attention":
        bias, rotary = config["attention_bias"], config["rope_parameters"].get("partial_rotary_factor", 1)
        return attention(config, rotary=rotary, qk_norm=True, qkv_bias=bias, out_bias=bias, output_gate=True)
    if kind != "linear_attention":
        raise Unsupported(f"the layer type {kind!r} in a {config['model_type']} model")
    spec = DeltaNetSpec(
        num_heads=config["linear_num_value_heads"],
        num_kv_heads=config["linear_num_key_heads"],
        head_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        kernel_size=config["linear_conv_kernel_dim"],
    )
    if spec.num_heads % spec.num_kv_heads:
        raise Unsupported(f"{spec.num_heads} value heads over {spec.num_kv_heads} key heads")
    return spec


def layer(config: Config, index: int) -> LayerSpec:
    return LayerSpec(mixer(config, index), MlpSpec(config["intermediate_size"]))


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    layer,
    norm="centered",
    partial_rope=True,
    names={r"\.in_proj_[qkv]\.": ".in_proj_qkv."},
    spellings={r"^model\.language_model\.": "model."},
    unused=r"^(mtp|model\.visual)\.",
)
