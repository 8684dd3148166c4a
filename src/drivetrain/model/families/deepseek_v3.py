"""DeepSeek-V3: latent attention, and experts that are chosen by sigmoids and balanced by a bias."""

import math

from drivetrain.errors import InputError
from drivetrain.model.families.family import Config, Family, Unsupported
from drivetrain.model.layer_specs import LatentAttentionSpec, LayerSpec, MlpSpec, MoeSpec


def mlp(config: Config, index: int) -> MlpSpec | MoeSpec:
    if index < config["first_k_dense_replace"]:
        return MlpSpec(config["intermediate_size"])
    spec = MoeSpec(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        intermediate_size=config["moe_intermediate_size"],
        renormalize=bool(config["norm_topk_prob"]),
        shared_intermediate_size=config["moe_intermediate_size"] * config["n_shared_experts"],
        sigmoid=True,
        groups=config["n_group"],
        top_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
    )
    size = spec.num_experts // spec.groups
    if size < 2 or spec.num_experts % spec.groups or not spec.top_k / size <= spec.top_groups <= spec.groups:
        groups = f"{spec.top_groups} of {spec.groups} groups (topk_group, n_group)"
        raise InputError(f"{spec.top_k} of {spec.num_experts} experts cannot be chosen from {groups}")
    return spec


def layer(config: Config, index: int) -> LayerSpec:
    rope, scale = config["rope_parameters"], (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    if config["num_key_value_heads"] != config["num_attention_heads"]:
        raise Unsupported("latent attention with grouped heads")
    mixer = LatentAttentionSpec(
        num_heads=config["num_attention_heads"],
        query_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        nope_dim=config["qk_nope_head_dim"],
        rotary_dim=config["qk_rope_head_dim"],
        value_dim=config["v_head_dim"],
        scale=scale,
        interleaved=bool(config["rope_interleave"]),
        bias=config["attention_bias"],
    )
    return LayerSpec(mixer, mlp(config, index))


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    layer,
    shared_expert="ungated",
    keys={"num_experts": "n_routed_experts"},
    required={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
    derived=("head_dim", "qk_head_dim"),
    ships_code=True,
    names={r"\.shared_expert\.": ".shared_experts."},
    unused=r"^model\.layers\.{layers}\.",  # the layer for multi-token prediction
)
