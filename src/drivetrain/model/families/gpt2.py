"""GPT-2, which is also Megatron's classic GPT: LayerNorm, learned positions and an MLP with GELU."""

from typing import Literal

from drivetrain.model.families.family import Config, Family, Unsupported
from drivetrain.model.layer_specs import AttentionSpec, LayerSpec, MlpSpec

_EXACT, _TANH = ("gelu", "gelu_python"), ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast")


def layer(config: Config, index: int) -> LayerSpec:
    width, heads = config["n_embd"], config["n_head"]
    if width % heads:
        raise Unsupported(f"{heads} heads in a width of {width}")
    activation: Literal["gelu", "gelu_tanh"] = "gelu" if config["activation_function"] in _EXACT else "gelu_tanh"
    mixer = AttentionSpec(heads, heads, width // heads, rotary=0, qkv_bias=True, out_bias=True)
    return LayerSpec(mixer, MlpSpec(config["n_inner"] or 4 * width, bias=True, activation=activation))


FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    layer,
    norm="layer",
    learned_positions=True,
    keys={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    required={
        "activation_function": _EXACT + _TANH,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    derived=("head_dim", "num_key_value_heads"),
    names={
        r"^model\.embed_tokens\.": "transformer.wte.",
        r"^model\.embed_positions\.": "transformer.wpe.",
        r"^model\.norm\.": "transformer.ln_f.",
        r"^model\.layers\.": "transformer.h.",
        r"\.input_layernorm\.": ".ln_1.",
        r"\.self_attn\.[qkv]_proj\.": ".attn.c_attn.",
        r"\.self_attn\.o_proj\.": ".attn.c_proj.",
        r"\.post_attention_layernorm\.": ".ln_2.",
        r"\.up_proj\.": ".c_fc.",
        r"\.down_proj\.": ".c_proj.",
    },
    transposed=r"\.c_\w+\.weight",
    spellings={r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."},
    ignored=r"\.attn\.(masked_)?bias$",  # the causal mask
)
