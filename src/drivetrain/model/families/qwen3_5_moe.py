"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, beside a gated shared one."""

from dataclasses import replace

from drivetrain.model.families import qwen3_5
from drivetrain.model.families.family import Config
from drivetrain.model.families.qwen2_moe import UNGATED_KEY
from drivetrain.model.layer_specs import LayerSpec, MoeSpec


def layer(config: Config, index: int) -> LayerSpec:
    sizes = config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"]
    moe = MoeSpec(*sizes, True, config["shared_expert_intermediate_size"], config.get(UNGATED_KEY, True))
    return LayerSpec(qwen3_5.mixer(config, index), moe)


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    layer=layer,
    shared_expert="gated",
    peft_stacks=True,
)
