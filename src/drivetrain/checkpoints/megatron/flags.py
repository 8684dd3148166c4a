"""Megatron's arguments for one of our models, and the flags of `pretrain_gpt.py` that give them."""

import math
import shlex
from dataclasses import asdict, replace
from typing import Any

import torch

from drivetrain.checkpoints.megatron.architecture import config_of
from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.sharded_tensor import EMBEDDING, ShardedTensor
from drivetrain.config.model import ModelConfig
from drivetrain.errors import InputError
from drivetrain.model import family_config
from drivetrain.model.layer_specs import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec, MoeSpec
from drivetrain.model.rope import frequencies
from drivetrain.model.spec import ModelSpec

Given = dict[str, Any]

_SPELLINGS = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
_WHEN_OFF = {"add_bias_linear": "disable_bias_linear", "bias_gelu_fusion": "no_bias_gelu_fusion"}
_WHEN_OFF["yarn_correction_range_round_to_int"] = "no_yarn_correction_range_round_to_int"


def arguments_of(spec: ModelSpec, biased: bool) -> tuple[Given, ModelSpec]:
    """The arguments, and the spec that they read back as. That may have further biases, which are zeros.

    With `biased`, every linear layer gets a bias. It refuses a model that would not compute the same.
    """
    dense = next((layer.mlp for layer in spec.layers if isinstance(layer.mlp, MlpSpec)), None)
    given: Given = {
        "num_layers": spec.num_layers,
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": (dense or spec.layers[0].mlp).intermediate_size,
        "max_position_embeddings": spec.context_length,
        "normalization": "LayerNorm" if spec.norm.kind == "layer" else "RMSNorm",
        "layernorm_epsilon": spec.norm.eps,
        "layernorm_zero_centered_gamma": spec.norm.kind == "centered",
        "add_bias_linear": biased,
        "untie_embeddings_and_output_weights": not spec.tied_embeddings,
        "init_method_std": spec.init_std,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        # Padding would add logits of zero to the softmax.
        "vocab_size": spec.vocab_size,
        "padded_vocab_size": spec.vocab_size,
        "make_vocab_size_divisible_by": 1,
    }
    if dense and dense.activation != "swiglu":
        given["bias_gelu_fusion"] = dense.activation == "gelu_tanh"
    elif spec.moe and spec.moe.clamp:
        given |= {"quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": spec.moe.clamp[1]}
        given["bias_gelu_fusion"] = False  # Megatron's fused form clamps before it adds the bias
    else:
        given["swiglu"] = True
    given |= _mixers(spec) | _positions(spec) | (_experts(spec, spec.moe) if spec.moe else {})
    if (moe := spec.moe) and moe.top_groups < moe.groups and moe.top_k // moe.top_groups != 2:
        raise InputError(
            f"Megatron would rank its groups of experts by their best {moe.top_k // moe.top_groups}, not two"
        )
    try:
        args = Arguments.model_validate(given | {"passes_rope_factor": True})
        config = config_of(args, {EMBEDDING: ShardedTensor((spec.vocab_size, spec.hidden_size), torch.float32)})
        back = family_config.read_spec(family_config.standard_config(config, ModelConfig(source="any")))
    except InputError as error:
        raise InputError(f"it cannot be written for Megatron and read back: {error}") from None
    if difference := _difference(spec, back):
        raise InputError(f"Megatron's flags cannot express {difference}")
    return given, back


def flags_of(given: Given) -> list[str]:
    """The flags for these arguments, each with its value, quoted for a shell."""
    flags = []
    for key, value in given.items():
        name = _WHEN_OFF[key] if key in _WHEN_OFF else _SPELLINGS.get(key, key)
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            flags += [flag] if value != (key in _WHEN_OFF) else []
        elif value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            flags.append(f"{flag} {shlex.quote(f'[{text}]' if isinstance(value, list) else text)}")
    return flags


def _mixers(spec: ModelSpec) -> Given:
    attention, mixers = spec.attention, [layer.mixer for layer in spec.layers]
    if not isinstance(attention, AttentionSpec):
        return {
            "num_attention_heads": attention.num_heads,
            "multi_latent_attention": True,
            "qk_layernorm": True,
            "q_lora_rank": attention.query_rank,
            "kv_lora_rank": attention.kv_rank,
            "qk_head_dim": attention.nope_dim,
            "qk_pos_emb_head_dim": attention.rotary_dim,
            "v_head_dim": attention.value_dim,
        }
    given: Given = {"num_attention_heads": attention.num_heads, "kv_channels": attention.head_dim}
    if attention.num_kv_heads < attention.num_heads:
        given |= {"group_query_attention": True, "num_query_groups": attention.num_kv_heads}
    given |= {"add_qkv_bias": attention.qkv_bias, "qk_layernorm": attention.qk_norm}
    given |= {"attention_output_gate": True} if attention.output_gate else {}
    given |= {"softmax_type": "learnable"} if attention.sinks else {}
    if window := next(filter(None, spec.sliding_windows), None):
        given["window_size"] = window - 1, 0
        if None in spec.sliding_windows:
            given["window_attn_skip_freq"] = [int(bool(each)) for each in spec.sliding_windows]
    if spec.rope and any(without := [int(isinstance(each, AttentionSpec) and not each.rotary) for each in mixers]):
        given["no_rope_freq"] = without
    if delta := spec.deltanet:
        given |= {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [int(isinstance(each, DeltaNetSpec)) for each in mixers],
            "linear_conv_kernel_dim": delta.kernel_size,
            "linear_key_head_dim": delta.head_dim,
            "linear_value_head_dim": delta.value_dim,
            "linear_num_key_heads": delta.num_kv_heads,
            "linear_num_value_heads": delta.num_heads,
        }
    return given


def _positions(spec: ModelSpec) -> Given:
    if spec.learned_positions:
        return {"position_embedding_type": "learned_absolute"}
    rope, attention, kind = spec.rope, spec.attention, spec.rope["rope_type"]
    given: Given = {"position_embedding_type": "rope", "rotary_base": int(rope["rope_theta"])}
    if isinstance(attention, AttentionSpec) and 0 < attention.rotary < 1:
        given["rotary_percent"] = attention.rotary
    if kind == "yarn":
        growth, amplitude = 0.1 * math.log(max(rope["factor"], 1)), frequencies(rope, spec.rotary_dim)[1]
        everywhere = 0 if isinstance(attention, AttentionSpec) else rope.get("mscale_all_dim") or 0
        given |= {"rotary_scaling_factor": rope["factor"], "mscale_all_dim": everywhere}
        given["mscale"] = round((amplitude * (1 + growth * everywhere) - 1) / growth, 12) if growth else 1.0
    if not isinstance(attention, AttentionSpec):
        if kind == "yarn":
            given["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        return given | {"rope_type": "yarn" if kind == "yarn" else "rope"}
    if kind == "yarn":
        given |= {
            "position_embedding_type": "yarn",
            "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
            "yarn_beta_fast": rope.get("beta_fast") or 32.0,
            "yarn_beta_slow": rope.get("beta_slow") or 1.0,
            "yarn_correction_range_round_to_int": rope.get("truncate", True),
        }
    elif kind == "llama3":
        given |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    elif kind == "linear":
        given["rotary_seq_len_interpolation_factor"] = int(rope["factor"])
    return given


def _experts(spec: ModelSpec, moe: MoeSpec) -> Given:
    given: Given = {
        "num_experts": moe.num_experts,
        "moe_router_topk": moe.top_k,
        "moe_ffn_hidden_size": moe.intermediate_size,
        "moe_router_pre_softmax": not (moe.renormalize or moe.sigmoid),
        "moe_shared_expert_intermediate_size": moe.shared_intermediate_size or None,
        "moe_shared_expert_gate": moe.shared_gate and moe.shared_intermediate_size > 0,
    }
    if not all(sparse := [int(isinstance(layer.mlp, MoeSpec)) for layer in spec.layers]):
        given["moe_layer_freq"] = sparse
    if moe.sigmoid:
        given |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        given |= {"moe_router_dtype": "fp32", "moe_router_topk_scaling_factor": moe.scale}
    if moe.top_groups < moe.groups:
        given |= {"moe_router_num_groups": moe.groups, "moe_router_group_topk": moe.top_groups}
    return {key: value for key, value in given.items() if value is not None}


def _difference(spec: ModelSpec, back: ModelSpec) -> str | None:
    """Something in the arithmetic that the arguments have lost, if there is any."""
    ours, theirs = (frequencies(each.rope, each.rotary_dim) for each in (spec, back))
    if ours[0].shape != theirs[0].shape or not (
        torch.allclose(ours[0], theirs[0], 1e-6, 0) and math.isclose(ours[1], theirs[1])
    ):
        return f"this rope: {spec.rope}"
    for index, layers in enumerate(zip(spec.layers, back.layers, strict=True)):
        for one, other in zip(*map(_arithmetic, layers), strict=True):
            for key, value in one.items():
                if value != other.get(key) and not (isinstance(value, float) and math.isclose(value, other[key])):
                    return f"{key} = {value} in layer {index}"
    return None


def _arithmetic(layer: LayerSpec) -> list[dict[str, Any]]:
    """The fields of a layer's mixer and MLP, without those that a bias of zeros or an unused part leaves the same."""
    mlp = layer.mlp
    if isinstance(mlp, MoeSpec):
        mlp = replace(mlp, shared_gate=mlp.shared_gate and mlp.shared_intermediate_size > 0)
        mlp = replace(mlp, groups=1, top_groups=1) if mlp.groups == mlp.top_groups else mlp
    return [
        {key: value for key, value in asdict(part).items() if not key.endswith("bias")} for part in (layer.mixer, mlp)
    ]
