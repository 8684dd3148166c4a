"""Qwen2-MoE: experts in some or all layers, beside a shared one."""

from drivetrain.model.families.family import Config, Family, attention, layer_window
from drivetrain.model.layer_specs import LayerSpec, MlpSpec, MoeSpec

UNGATED_KEY = "shared_expert_gated"
"""False in the config of a model whose shared expert has no gate. transformers ignores the key."""


def mlp(config: Config, index: int, shared: int = 0) -> MlpSpec | MoeSpec:
    """A layer's MLP, with a shared expert of that size."""
    experts = config.get("num_local_experts") or config.get("num_experts")
    if not experts or (index + 1) % config["decoder_sparse_step"] or index in config["mlp_only_layers"]:
        return MlpSpec(config["intermediate_size"])
    sizes = experts, config["num_experts_per_tok"], config["moe_intermediate_size"]
    return MoeSpec(*sizes, config["norm_topk_prob"], shared, config.get(UNGATED_KEY, True))


def layer(config: Config, index: int) -> LayerSpec:
    mixer = attention(config, window=layer_window(config, index), qkv_bias=config["qkv_bias"])
    return LayerSpec(mixer, mlp(config, index, config["shared_expert_intermediate_size"]))


FAMILY = Family("qwen2_moe", "Qwen2MoeForCausalLM", layer, shared_expert="gated")
