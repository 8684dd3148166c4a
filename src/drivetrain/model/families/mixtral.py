"""Mixtral: Mistral with experts."""

from drivetrain.model.families import mistral
from drivetrain.model.families.family import Config, Family
from drivetrain.model.layer_specs import LayerSpec, MoeSpec


def layer(config: Config, index: int) -> LayerSpec:
    moe = MoeSpec(config["num_experts"], config["num_experts_per_tok"], config["intermediate_size"], renormalize=True)
    return LayerSpec(mistral.layer(config, index).mixer, moe)


FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    layer,
    keys={"num_experts": "num_local_experts"},
    names={
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
        r"\.mlp\.": ".block_sparse_moe.",
    },
)
