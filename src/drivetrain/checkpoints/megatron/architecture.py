"""The Hugging Face config that computes what a Megatron model does."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.sharded_tensor import ShardedTensor
from drivetrain.errors import InputError
from drivetrain.model.families import UNGATED_KEY, Config

Tensors = Mapping[str, ShardedTensor]

EMBEDDING = "embedding.word_embeddings.weight"

# Arguments that change the arithmetic, with the value at which they do not. The last few are from forks.
_NEUTRAL: dict[str, Any] = {
    "rotary_percent": 1, "no_rope_freq": 0, "multi_latent_attention": False, "qk_l2_norm": False,
    "attention_output_gate": False, "softmax_type": "vanilla", "attn_logit_softcapping": 0,
    "experimental_attention_variant": "", "apply_residual_connection_post_layernorm": False, "glu_linear_offset": 0,
    "activation_func_clamp_value": None, "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None, "is_hybrid_model": False, "hybrid_override_pattern": "",
    "hybrid_layer_pattern": "", "heterogeneous_layers_config_path": "", "heterogeneous_block_specs": False,
    "enable_mhc_connections": False, "wide_residual_num_streams": None, "wide_residual": None, "use_mup": False,
    "mup_embedding_mult": 1, "mup_output_mult": 1, "use_legacy_models": False,
    "final_logit_softcapping": 0, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
}  # fmt: skip
_NEUTRAL_MOE: dict[str, Any] = {
    "moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1, "moe_router_enable_expert_bias": False,
    "moe_router_topk_limited_devices": 0, "moe_apply_probs_on_input": False,
    "moe_latent_size": 0, "moe_shortcut_connection": False, "moe_num_hash_layers": 0,
    "moe_mlp_glu_interleave_size": 0, "moe_shared_expert_glu_interleave_size": 0,
}  # fmt: skip


def config_of(args: Arguments, tensors: Tensors) -> Config:
    """The Hugging Face config of a checkpoint.

    A part counts as present if the arguments or the tensors have it, so that one without the other shows later.
    """
    _check_arithmetic(args)
    if EMBEDDING not in tensors:
        raise InputError(f"it lacks {EMBEDDING}, so it is no GPT model in the format torch_dist or torch")
    heads, windows = args.num_attention_heads, _windows(args)
    qk_norm = args.qk_layernorm or any(name.endswith("q_layernorm.weight") for name in tensors)
    bias = has_qkv_bias(args, tensors)
    config: Config = {
        "vocab_size": tensors[EMBEDDING].size[0],
        "hidden_size": args.hidden_size,
        "intermediate_size": args.ffn_hidden_size,
        "num_hidden_layers": args.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": (args.group_query_attention and args.num_query_groups) or heads,
        "head_dim": _head_dim(args),
        "max_position_embeddings": args.max_position_embeddings,
        "rms_norm_eps": args.layernorm_epsilon,
        "initializer_range": args.init_method_std,
        "tie_word_embeddings": not args.untie_embeddings_and_output_weights,
        "rope_parameters": {"rope_theta": args.rotary_base, **_rope(args)},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if args.add_bias_linear and (args.num_experts or qk_norm or any(windows)):
        _refuse("add_bias_linear together with experts, QK norms or a sliding window")
    if args.num_experts:
        config |= _experts(args, tensors, qk_norm, bias, len(set(windows)) > 1)
    elif qk_norm:
        config |= {"model_type": "qwen3", "attention_bias": bias}
    elif args.add_bias_linear or not (bias or any(windows)):
        config |= {"model_type": "llama", "attention_bias": args.add_bias_linear, "mlp_bias": args.add_bias_linear}
    else:
        config["model_type"] = "qwen2" if bias or len(set(windows)) > 1 else "mistral"
    return config | _window_keys(config["model_type"], windows)


def has_qkv_bias(args: Arguments, tensors: Tensors) -> bool:
    return args.add_qkv_bias or args.add_bias_linear or any(name.endswith("linear_qkv.bias") for name in tensors)


def _refuse(what: str) -> NoReturn:
    raise InputError(f"no supported Hugging Face family can express {what}")


def _head_dim(args: Arguments) -> int:
    return args.kv_channels or args.hidden_size // args.num_attention_heads


def _check_arithmetic(args: Arguments) -> None:
    """Refuses the arguments whose computation no supported family has."""
    unsupported = []
    for key, allowed in {"position_embedding_type": ("rope", "yarn"), "normalization": ("RMSNorm",)}.items():
        if getattr(args, key) not in allowed:
            unsupported.append(f"{key} = {getattr(args, key)}")
    if not args.swiglu:
        unsupported.append("an MLP other than swiglu")
    if args.softmax_scale and not math.isclose(args.softmax_scale**2 * _head_dim(args), 1, rel_tol=1e-6):
        unsupported.append(f"softmax_scale = {args.softmax_scale}")
    others = args.model_extra or {}
    of_experts = _NEUTRAL_MOE | {"moe_router_group_topk": others.get("moe_router_num_groups")}
    for key, plain in (_NEUTRAL | (of_experts if args.num_experts else {})).items():
        value = others.get(key, plain)
        if any(each != plain for each in (value if isinstance(value, list) else [value])):
            unsupported.append(f"{key} = {reprlib.repr(value)}")
    if unsupported:
        _refuse(", ".join(unsupported))


def rope_factor(args: Arguments) -> float:
    """The Llama 3 scaling factor that the model was really trained with."""
    return args.rope_scaling_factor if args.passes_rope_factor else 8.0


def _rope(args: Arguments) -> Config:
    """The scaling among the config's `rope_parameters`."""
    stretch = args.rotary_seq_len_interpolation_factor
    if stretch != 1 and (args.use_rope_scaling or args.position_embedding_type == "yarn"):
        _refuse("rotary_seq_len_interpolation_factor together with another rope scaling")
    if args.position_embedding_type == "yarn":
        log_factor = math.log(max(args.rotary_scaling_factor, 1))
        up, down = (1 + 0.1 * scale * log_factor for scale in (args.mscale, args.mscale_all_dim))
        return {
            "rope_type": "yarn",
            "factor": args.rotary_scaling_factor,
            "original_max_position_embeddings": args.yarn_original_max_position_embeddings,
            "beta_fast": args.yarn_beta_fast,
            "beta_slow": args.yarn_beta_slow,
            "truncate": args.yarn_correction_range_round_to_int,
            "attention_factor": up / down,
        }
    if args.use_rope_scaling:
        return {
            "rope_type": "llama3",
            "factor": rope_factor(args),
            "low_freq_factor": args.low_freq_factor,
            "high_freq_factor": args.high_freq_factor,
            "original_max_position_embeddings": args.old_context_len,
        }
    return {"rope_type": "default"} if stretch == 1 else {"rope_type": "linear", "factor": stretch}


def _windows(args: Arguments) -> list[int | None]:
    """Each layer's sliding window, or None.

    Megatron counts the tokens to the left, and transformers counts the token itself too.
    """
    left, right = args.window_size or (-1, 0)
    if left < 0:
        return [None] * args.num_layers
    if right:
        _refuse(f"window_size = {args.window_size}")
    skip, layers = args.window_attn_skip_freq, range(1, args.num_layers + 1)
    sliding = skip if isinstance(skip, list) else [layer % skip if skip else 1 for layer in layers]
    if len(sliding) != args.num_layers:
        raise InputError(f"its window_attn_skip_freq has {len(sliding)} entries for {args.num_layers} layers")
    return [left + 1 if each else None for each in sliding]


def _window_keys(family: str, windows: list[int | None]) -> Config:
    """The config keys by which a family says these windows."""
    window = next(filter(None, windows), None)
    if window and family in ("qwen2", "qwen3", "qwen2_moe"):
        kinds = ["sliding_attention" if each else "full_attention" for each in windows]
        return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
    if len(set(windows)) > 1:
        _refuse(f"a sliding window on only some layers of a {family} model")
    switch = {"use_sliding_window": True} if family == "qwen3_moe" else {}
    return {"sliding_window": window, **switch} if window else {}


def _experts(args: Arguments, tensors: Tensors, qk_norm: bool, bias: bool, windowed: bool) -> Config:
    """The family and config keys of a mixture of experts.

    Qwen2-MoE takes whatever Mixtral cannot, as its shared expert may have no rows.
    """
    dense = [n for n in range(args.num_layers) if f"decoder.layers.{n}.mlp.linear_fc1.weight" in tensors]
    shared = (each.size[-1] for name, each in tensors.items() if name.endswith("shared_experts.linear_fc2.weight"))
    shared_width = args.moe_shared_expert_intermediate_size or next(shared, 0)
    gated = args.moe_shared_expert_gate or any(name.endswith("shared_experts.gate_weight") for name in tensors)
    sinkhorn = "sinkhorn" in args.moe_router_load_balancing_type  # outside training, it is a softmax or a sigmoid
    if sinkhorn and args.moe_router_topk == 1:
        _refuse("sinkhorn routing to one expert")
    if shared_width and qk_norm:
        _refuse("a shared expert together with QK norms")
    renormalize, width = not (args.moe_router_pre_softmax or sinkhorn), args.moe_ffn_hidden_size or args.ffn_hidden_size
    config: Config = {"num_experts_per_tok": args.moe_router_topk}
    if renormalize and not (shared_width or qk_norm or bias or dense or windowed):
        return config | {"model_type": "mixtral", "num_local_experts": args.num_experts, "intermediate_size": width}
    config |= {"num_experts": args.num_experts, "moe_intermediate_size": width}
    config |= {"norm_topk_prob": renormalize, "mlp_only_layers": dense}
    if qk_norm:
        return config | {"model_type": "qwen3_moe", "attention_bias": bias}
    config |= {UNGATED_KEY: False} if shared_width and not gated else {}
    return config | {"model_type": "qwen2_moe", "qkv_bias": bias, "shared_expert_intermediate_size": shared_width}
