"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped SwiGLU."""

from drivetrain.model.families.family import Config, Family, attention, layer_window
from drivetrain.model.layer_specs import LayerSpec, MoeSpec


def layer(config: Config, index: int) -> LayerSpec:
    bias = config["attention_bias"]
    mixer = attention(config, window=layer_window(config, index), qkv_bias=bias, out_bias=bias, sinks=True)
    sizes = config["num_experts"], config["num_experts_per_tok"], config["intermediate_size"]
    # A softmax over the chosen experts is a renormalized one over all.
    moe = MoeSpec(*sizes, renormalize=True, bias=True, clamp=(config["swiglu_alpha"], config["swiglu_limit"]))
    return LayerSpec(mixer, moe)


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    layer,
    keys={"num_experts": "num_local_experts"},
    names={
        r"\.mlp\.gate\.": ".mlp.router.",
        r"\.experts\.\d+\.(gate|up)_proj": ".experts.gate_up_proj",
        r"\.experts\.\d+\.": ".experts.",
        r"(\.experts\.\w+)\.weight": r"\1",
        r"(\.experts\.\w+)\.bias": r"\1_bias",
    },
    transposed=r"\.experts\.\w+_proj$",
    interleaved=r"\.gate_up_proj",
)
