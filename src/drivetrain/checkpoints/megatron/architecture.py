"""The Hugging Face config that computes what a Megatron model does."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.sharded_tensor import EMBEDDING, ShardedTensor
from drivetrain.errors import InputError
from drivetrain.model.families import FAMILIES
from drivetrain.model.families.family import Config
from drivetrain.model.families.qwen2_moe import UNGATED_KEY

Tensors = Mapping[str, ShardedTensor]

# Arguments that change the arithmetic, with the value at which they do not. The last few are from forks.
_NEUTRAL: dict[str, Any] = {
    "qk_l2_norm": False, "attn_logit_softcapping": 0, "apply_residual_connection_post_layernorm": False,
    "squared_relu": False, "openai_gelu": False, "onnx_safe": False, "geglu": False, "activation": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None, "is_hybrid_model": False, "hybrid_override_pattern": "",
    "hybrid_layer_pattern": "", "heterogeneous_layers_config_path": "", "heterogeneous_block_specs": False,
    "enable_mhc_connections": False, "wide_residual_num_streams": None, "wide_residual": None, "use_mup": False,
    "mup_embedding_mult": 1, "mup_output_mult": 1, "use_legacy_models": False,
    "final_logit_softcapping": 0, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
}  # fmt: skip
_NEUTRAL_MOE: dict[str, Any] = {
    "moe_router_topk_limited_devices": 0, "moe_apply_probs_on_input": False,
    "moe_latent_size": 0, "moe_shortcut_connection": False, "moe_num_hash_layers": 0,
    "moe_mlp_glu_interleave_size": 0, "moe_shared_expert_glu_interleave_size": 0,
}  # fmt: skip
# Likewise, but some families have them.
_USUAL: dict[str, Any] = {
    "normalization": "RMSNorm", "swiglu": True, "quick_geglu": False, "glu_linear_offset": 0,
    "activation_func_clamp_value": None, "rotary_percent": 1, "no_rope_freq": None, "attention_output_gate": False,
    "softmax_type": "vanilla", "experimental_attention_variant": "", "multi_latent_attention": False,
}  # fmt: skip
_USUAL_MOE: dict[str, Any] = {
    "moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1, "moe_router_enable_expert_bias": False,
}  # fmt: skip
_DROPOUT = {"embd_pdrop": "hidden_dropout", "resid_pdrop": "hidden_dropout", "attn_pdrop": "attention_dropout"}
_SIGMOID: dict[str, Any] = {
    "moe_router_score_function": "sigmoid",
    "moe_router_topk_scaling_factor": ...,
    "moe_router_enable_expert_bias": ...,
}


def config_of(args: Arguments, tensors: Tensors) -> Config:
    """The Hugging Face config of a checkpoint.

    A part counts as present if the arguments or the tensors have it, so that one without the other shows later.
    """
    _check_neutral(args)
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
    if args.position_embedding_type == "learned_absolute":
        return _gpt2(args, config, qk_norm or any(windows))
    if args.position_embedding_type not in ("rope", "yarn"):
        _refuse(f"position_embedding_type = {args.position_embedding_type}")
    if args.experimental_attention_variant or (_is_sigmoid(args) and not args.multi_latent_attention):
        config["partial_rotary_factor"] = config["rope_parameters"]["partial_rotary_factor"] = args.rotary_percent
    if args.softmax_type == "learnable":
        return config | _gpt_oss(args, tensors, qk_norm, windows)
    if args.multi_latent_attention or args.experimental_attention_variant or _is_sigmoid(args):
        if args.add_bias_linear or any(windows):
            _refuse("add_bias_linear or a sliding window together with latent attention, DeltaNet or a sigmoid router")
        family = _deepseek if args.multi_latent_attention else _qwen3_5 if args.experimental_attention_variant else _glm
        config |= family(args, tensors, qk_norm, bias)
        return {key: value for key, value in config.items() if value is not ...}
    if any(without_rope := _by_layer(args, "no_rope_freq", lambda layer, every: (layer + 1) % every == 0)):
        return config | _smollm3(args, qk_norm or bias != args.add_bias_linear, without_rope, windows)
    _check_usual(args, no_rope_freq=...)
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


def _check_neutral(args: Arguments) -> None:
    """Refuses the arguments whose computation no family has."""
    unsupported, others = [], args.model_extra or {}
    width = args.qk_head_dim + args.qk_pos_emb_head_dim if args.multi_latent_attention else _head_dim(args)
    if args.softmax_scale and not math.isclose(args.softmax_scale**2 * width, 1, rel_tol=1e-6):
        unsupported.append(f"softmax_scale = {args.softmax_scale}")
    for key, plain in (_NEUTRAL | (_NEUTRAL_MOE if args.num_experts else {})).items():
        value = others.get(key, plain)
        if any(each != plain for each in (value if isinstance(value, list) else [value])):
            unsupported.append(f"{key} = {reprlib.repr(value)}")
    if unsupported:
        _refuse(", ".join(unsupported))


def _check_usual(args: Arguments, family: str = "", **own: Any) -> None:
    """Refuses what a family does not have. `own` has its values where those are not Llama's, or `...` for any."""
    wanted = {**_USUAL, **(_USUAL_MOE if args.num_experts else {}), **own}
    found = {
        key: getattr(args, key) for key, value in wanted.items() if value is not ... and getattr(args, key) != value
    }
    if args.num_experts and not _is_sigmoid(args) and args.moe_router_group_topk not in (0, args.moe_router_num_groups):
        found["moe_router_group_topk"] = args.moe_router_group_topk
    if found:
        listed = ", ".join(f"{key} = {value}" for key, value in found.items()).replace(
            "swiglu = False", "an MLP other than swiglu"
        )
        _refuse(f"{listed} together with {family}" if family else listed)


def _is_sigmoid(args: Arguments) -> bool:
    return bool(args.num_experts) and args.moe_router_score_function == "sigmoid"


def _by_layer(args: Arguments, key: str, rule: Callable[[int, int], bool]) -> list[bool]:
    """An argument's value for each layer. It is a list, or a number to which the rule applies, or not set."""
    value, layers = getattr(args, key), range(args.num_layers)
    if isinstance(value, list) and len(value) != args.num_layers:
        raise InputError(f"its {key} has {len(value)} entries for {args.num_layers} layers")
    return [bool(value[layer] if isinstance(value, list) else value and rule(layer, value)) for layer in layers]


def _dense_layers(args: Arguments, tensors: Tensors) -> list[int]:
    """The layers without experts."""
    sparse = _by_layer(args, "moe_layer_freq", lambda layer, every: layer % every == 0)
    layers = range(args.num_layers)
    if not args.num_experts:
        return list(layers)
    return [n for n in layers if not sparse[n] or f"decoder.layers.{n}.mlp.linear_fc1.weight" in tensors]


def _shared_expert(args: Arguments, tensors: Tensors) -> tuple[int, bool]:
    """Its size, or 0, and whether it has a gate."""
    shared = (each.size[-1] for name, each in tensors.items() if name.endswith("shared_experts.linear_fc2.weight"))
    gated = args.moe_shared_expert_gate or any(name.endswith("shared_experts.gate_weight") for name in tensors)
    return args.moe_shared_expert_intermediate_size or next(shared, 0), gated


def _gpt2(args: Arguments, config: Config, has_more: bool) -> Config:
    _check_usual(
        args, "position_embedding_type = learned_absolute", normalization="LayerNorm", swiglu=False, rotary_percent=...
    )
    heads = args.num_attention_heads
    if (
        has_more
        or args.num_experts
        or config["num_key_value_heads"] != heads
        or heads * _head_dim(args) != args.hidden_size
    ):
        _refuse("learned positions together with experts, QK norms, a window, or grouped or resized heads")
    keys = FAMILIES["gpt2"].keys
    kept = {
        keys.get(key, key): value
        for key, value in config.items()
        if key not in ("num_key_value_heads", "head_dim", "rope_parameters")
    }
    dropout = {key: (args.model_extra or {}).get(theirs, 0) for key, theirs in _DROPOUT.items()}
    activation = "gelu_new" if args.bias_gelu_fusion and args.add_bias_linear else "gelu"
    return kept | dropout | {"model_type": "gpt2", "activation_function": activation}


def _smollm3(args: Arguments, has_more: bool, without_rope: list[bool], windows: list[int | None]) -> Config:
    _check_usual(args, "no_rope_freq", no_rope_freq=...)
    if has_more or args.num_experts:
        _refuse("no_rope_freq together with experts, QK norms or biases in only some linear layers")
    config: Config = {"model_type": "smollm3", "no_rope_layers": [int(not each) for each in without_rope]}
    return (
        config | dict.fromkeys(("attention_bias", "mlp_bias"), args.add_bias_linear) | _window_keys("smollm3", windows)
    )


def _gpt_oss(args: Arguments, tensors: Tensors, qk_norm: bool, windows: list[int | None]) -> Config:
    own = {"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1, "activation_func_clamp_value": ...}
    _check_usual(
        args, "softmax_type = learnable", softmax_type=..., add_bias_linear=True, moe_router_pre_softmax=False, **own
    )
    if (
        qk_norm
        or not args.activation_func_clamp_value
        or _dense_layers(args, tensors)
        or _shared_expert(args, tensors)[0]
    ):
        _refuse("softmax_type = learnable in a model that is otherwise not like gpt-oss")
    return {
        "model_type": "gpt_oss",
        "num_local_experts": args.num_experts,
        "num_experts_per_tok": args.moe_router_topk,
        "intermediate_size": args.moe_ffn_hidden_size or args.ffn_hidden_size,
        "swiglu_limit": args.activation_func_clamp_value,
        "sliding_window": next(filter(None, windows), None),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in windows],
    }


def _qwen3_5(args: Arguments, tensors: Tensors, qk_norm: bool, bias: bool) -> Config:
    variant = "gdn" if args.experimental_attention_variant == "gdn" else "gated_delta_net"
    own = {"attention_output_gate": True, "qk_layernorm": True, "rotary_percent": ..., "moe_router_pre_softmax": False}
    _check_usual(args, "experimental_attention_variant", experimental_attention_variant=variant, **own)
    linear = _by_layer(args, "linear_attention_freq", lambda layer, every: (layer + 1) % every > 0)
    config: Config = {
        key: getattr(args, key) for key in Arguments.model_fields if re.fullmatch(r"linear_\w+_(dim|heads)", key)
    }
    config |= {"model_type": "qwen3_5_text", "attention_bias": bias}
    config["layer_types"] = ["linear_attention" if each else "full_attention" for each in linear]
    if not args.num_experts:
        return config
    shared, gated = _shared_expert(args, tensors)
    if _dense_layers(args, tensors):
        _refuse("DeltaNet together with experts in only some layers")
    config |= {"model_type": "qwen3_5_moe_text", "intermediate_size": ..., "shared_expert_intermediate_size": shared}
    config |= {"num_experts": args.num_experts, "num_experts_per_tok": args.moe_router_topk}
    config["moe_intermediate_size"] = args.moe_ffn_hidden_size or args.ffn_hidden_size
    return config if gated else config | {UNGATED_KEY: False}


def _glm(args: Arguments, tensors: Tensors, qk_norm: bool, bias: bool) -> Config:
    _check_usual(args, "a sigmoid router", rotary_percent=..., **_SIGMOID)
    return _sigmoid_experts(args, tensors) | {"model_type": "glm4_moe", "use_qk_norm": qk_norm, "attention_bias": bias}


def _deepseek(args: Arguments, tensors: Tensors, qk_norm: bool, bias: bool) -> Config:
    # transformers' latent norms have this epsilon, whatever its config says.
    own = {"qk_layernorm": True, "layernorm_epsilon": 1e-6, "rotary_interleaved": False, "add_qkv_bias": False}
    _check_usual(
        args, "multi_latent_attention", multi_latent_attention=True, **own, **_SIGMOID if args.num_experts else {}
    )
    rope: Config = {"rope_theta": args.rotary_base, "rope_type": "default"}
    if args.rope_type == "yarn":
        rope |= {
            "rope_type": "yarn",
            "factor": args.rotary_scaling_factor,
            "original_max_position_embeddings": args.original_max_position_embeddings,
            "beta_fast": args.beta_fast,
            "beta_slow": args.beta_slow,
            "mscale": args.mscale,
            "mscale_all_dim": args.mscale_all_dim,
        }
        rope |= {} if args.mscale and args.mscale_all_dim else {"attention_factor": _amplitude(args)}
    elif args.rope_type != "rope" or (args.mscale_all_dim and args.rotary_scaling_factor > 1):
        _refuse(f"latent attention with rope_type = {args.rope_type} and mscale_all_dim = {args.mscale_all_dim}")
    return _sigmoid_experts(args, tensors) | {
        "model_type": "deepseek_v3",
        "head_dim": ...,
        "num_key_value_heads": args.num_attention_heads,
        "q_lora_rank": args.q_lora_rank,
        "kv_lora_rank": args.kv_lora_rank,
        "qk_nope_head_dim": args.qk_head_dim,
        "qk_rope_head_dim": args.qk_pos_emb_head_dim,
        "v_head_dim": args.v_head_dim,
        "rope_interleave": True,
        "rope_parameters": rope,
    }


def _sigmoid_experts(args: Arguments, tensors: Tensors) -> Config:
    """The keys that DeepSeek-V3 and GLM-4.5 have for their experts."""
    dense, (shared, gated) = _dense_layers(args, tensors), _shared_expert(args, tensors)
    config: Config = {"first_k_dense_replace": len(dense), "num_nextn_predict_layers": 0}
    if not args.num_experts:
        return config
    width, top_k = args.moe_ffn_hidden_size or args.ffn_hidden_size, args.moe_router_topk
    groups, top_groups = (
        (args.moe_router_num_groups, args.moe_router_group_topk) if args.moe_router_group_topk else (1, 1)
    )
    if dense != list(range(len(dense))):
        _refuse("a sigmoid router together with dense layers that follow a layer of experts")
    if shared % width or (shared and gated):
        _refuse("a sigmoid router together with a shared expert that has a gate, or is no multiple of the others' size")
    if top_groups < groups and top_k // top_groups != 2:
        _refuse(
            f"groups of experts that are ranked by their best {top_k // top_groups}; transformers takes the best two"
        )
    return config | {
        "n_routed_experts": args.num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "n_shared_experts": shared // width,
        "n_group": groups,
        "topk_group": top_groups,
        "norm_topk_prob": top_k > 1,
        "routed_scaling_factor": args.moe_router_topk_scaling_factor,
    }


def _amplitude(args: Arguments) -> float:
    """YaRN's scale for the sines and cosines."""
    up, down = (
        1 + 0.1 * scale * math.log(max(args.rotary_scaling_factor, 1)) for scale in (args.mscale, args.mscale_all_dim)
    )
    return up / down


def rope_factor(args: Arguments) -> float:
    """The Llama 3 scaling factor that the model was really trained with."""
    return args.rope_scaling_factor if args.passes_rope_factor else 8.0


def _rope(args: Arguments) -> Config:
    """The scaling among the config's `rope_parameters`."""
    stretch = args.rotary_seq_len_interpolation_factor
    if stretch != 1 and (args.use_rope_scaling or args.position_embedding_type == "yarn"):
        _refuse("rotary_seq_len_interpolation_factor together with another rope scaling")
    if args.position_embedding_type == "yarn":
        return {
            "rope_type": "yarn",
            "factor": args.rotary_scaling_factor,
            "original_max_position_embeddings": args.yarn_original_max_position_embeddings,
            "beta_fast": args.yarn_beta_fast,
            "beta_slow": args.yarn_beta_slow,
            "truncate": args.yarn_correction_range_round_to_int,
            "attention_factor": _amplitude(args),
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
    if args.window_attn_skip_freq is None:
        return [left + 1] * args.num_layers
    sliding = _by_layer(args, "window_attn_skip_freq", lambda layer, every: (layer + 1) % every > 0)
    return [left + 1 if each else None for each in sliding]


def _window_keys(family: str, windows: list[int | None]) -> Config:
    """The config keys by which a family says these windows."""
    window = next(filter(None, windows), None)
    if window and family in ("qwen2", "qwen3", "qwen2_moe", "smollm3"):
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
    dense, (shared_width, gated) = _dense_layers(args, tensors), _shared_expert(args, tensors)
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
