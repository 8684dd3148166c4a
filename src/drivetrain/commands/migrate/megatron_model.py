"""Megatron's architecture and tokenizer flags."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from drivetrain.checkpoints.megatron.architecture import rope_factor
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint, find_iteration
from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.errors import InputError

_SIZES = {"num_layers": "num_hidden_layers", "hidden_size": "hidden_size", "num_attention_heads": "num_attention_heads"}
_LATENT = {"kv_lora_rank": "kv_lora_rank", "qk_head_dim": "qk_nope_head_dim", "qk_pos_emb_head_dim": "qk_rope_head_dim"}
_LATENT["v_head_dim"] = "v_head_dim"
_SHAPE = """
    num_layers hidden_size num_attention_heads ffn_hidden_size kv_channels group_query_attention num_query_groups
    untie_* init_method_std norm_epsilon num_experts moe_router_topk moe_ffn_hidden_size moe_shared_expert_[ig]*
    moe_router_pre_softmax qk_layernorm add_qkv_bias *vocab_size* num_key_value_heads multi_latent_attention
    *_lora_rank qk_*head_dim v_head_dim moe_layer_freq moe_router_score_function moe_router_topk_scaling_factor
    moe_router_num_groups moe_router_group_topk no_bias_gelu_fusion rotary_percent no_rope_freq window_size
    window_attn_skip_freq softmax_type quick_geglu glu_linear_offset activation_func_clamp_value attention_output_gate
    experimental_attention_variant linear_*"""
_PARTS = {
    "position_embedding_type": ("rope", "only a classic GPT has learned positions"),
    "normalization": ("RMSNorm", "only a classic GPT has LayerNorm"),
    "swiglu": (True, "only a classic GPT has an MLP with GELU"),
    "disable_bias_linear": (True, "only a classic GPT has a bias in every linear layer"),
}
_TOKENIZERS = ("HuggingFaceTokenizer", "Llama2Tokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer")


def architecture(args: SettingMap, has_checkpoint: bool) -> None:
    """The rules for the model and its tokenizer. A checkpoint brings its own shape."""
    classic = _is_classic(args)
    if has_checkpoint and (args.has("use_checkpoint_args") or args.has("multi_latent_attention", "quick_geglu")):
        names = args.matching(f"{' '.join(_PARTS)} *rope* rotary_* mscale* yarn_* original_max_position_embeddings")
        args.skip("the checkpoint has the model's architecture", *names)
    elif classic:
        args.carried("a classic GPT is of the family gpt2", *_PARTS)
        args.skip("a classic GPT has no rope", *args.matching("rotary_*"))
    else:
        _parts(args)
        _rope(args, has_checkpoint)
    if has_checkpoint:
        args.skip("the checkpoint has the model's shape", *args.matching(_SHAPE))
    else:
        _shape(args, classic)
    args.copy({"max_position_embeddings": ("model.context_length", int)})
    args.copy({"hidden_dropout": ("model.dropout", float), "attention_dropout": ("model.attention_dropout", float)})
    _tokenizer(args, has_checkpoint)


def _is_classic(args: SettingMap) -> bool:
    """Whether the flags give Megatron's default model, which is a GPT-2."""
    others = (
        "use_rotary_position_embeddings no_position_embedding group_query_attention qk_layernorm multi_latent_attention"
    )
    plain = not args.has(*others.split()) and (args.get("num_experts", int) or 1) <= 1
    defaults = {name: args.defaults[name] for name in _PARTS}
    return plain and all(
        args.get(name, type(value)) == value and not args.is_unread(name) for name, value in defaults.items()
    )


def _parts(args: SettingMap) -> None:
    """Refuses the parts of a classic GPT in a model that is not one throughout."""
    if args.has("use_rotary_position_embeddings"):
        args.defaults["position_embedding_type"] = "rope"
        args.carried("the decoder has it too", "use_rotary_position_embeddings")
    args.skip("rope needs no learned positions", "no_position_embedding")
    changed: dict[str, None] = {}
    for name, (ours, why) in _PARTS.items():
        if args.get(name, type(ours)) == ours:
            args.carried("the decoder has it too", name)
        elif not args.is_unread(name):
            args.refuse(why, name)
            changed[why] = None
    if changed:
        args.actions.append(f"This config trains another architecture than the original: {'; '.join(changed)}.")


def _shape(args: SettingMap, classic: bool) -> None:
    """Fills `model.shape`, with the nearest family."""

    def put(key: str, value: object, *names: str) -> None:
        args.put(f"model.shape.{key}", value, *names)

    for name, key in _SIZES.items():
        put(key, args.count(name), name)
    width = args.count("hidden_size") or 0
    mlp = args.count("ffn_hidden_size") or (width * 8 // 3 // 64 * 64 if args.has("swiglu") else 4 * width)
    put("intermediate_size", mlp or None, "ffn_hidden_size" if args.has("ffn_hidden_size") else "hidden_size")
    is_latent = args.has("multi_latent_attention")
    if is_latent:
        args.skip("latent attention has sizes of its own", "group_query_attention", "num_query_groups", "kv_channels")
    elif args.has("group_query_attention"):
        put("num_key_value_heads", args.count("num_query_groups"), "group_query_attention", "num_query_groups")
    else:
        args.skip("Megatron ignores it without --group-query-attention", "num_query_groups")
        put("num_key_value_heads", args.count("num_key_value_heads"), "num_key_value_heads")
    heads, channels = args.count("num_attention_heads") or 0, args.count("kv_channels")
    if classic and channels and heads * channels != width:
        args.refuse("a gpt2 model's heads divide its width", "kv_channels")
    elif classic:
        args.carried("it follows from the width", "kv_channels")
    elif not is_latent:
        put("head_dim", channels, "kv_channels")
    untie = "untie_embeddings_and_output_weights"
    put("tie_word_embeddings", not args.has(untie), untie)
    put("initializer_range", args.get("init_method_std", float), "init_method_std")
    put("rms_norm_eps", args.get("norm_epsilon", float), "norm_epsilon")

    experts = args.get("num_experts", int) or 1  # Megatron-DeepSpeed says 1 for a dense model
    if classic:
        put("model_type", "gpt2")
        put("activation_function", "gelu" if args.has("no_bias_gelu_fusion") else "gelu_new", "no_bias_gelu_fusion")
        args.carried("every linear layer has a bias", "add_qkv_bias")
    elif is_latent or (experts > 1 and args.get("moe_router_score_function", str) == "sigmoid"):
        _deepseek_or_glm(args, put, mlp, experts)
    else:
        _llama_or_qwen(args, put, mlp, experts)
    if experts > 1:
        put("num_experts", experts, "num_experts")
        put("num_experts_per_tok", args.count("moe_router_topk"), "moe_router_topk")
    else:
        args.skip("the model has no experts", *args.matching("moe_*"))


def _llama_or_qwen(args: SettingMap, put: Callable[..., None], mlp: int, experts: int) -> None:
    """The rest of the shape, for a Llama, a Mixtral or one of Qwen's families."""
    has_norms, has_bias = args.has("qk_layernorm"), args.has("add_qkv_bias")
    shared = args.count("moe_shared_expert_intermediate_size")
    renormalizes = not args.has("moe_router_pre_softmax")
    if experts <= 1:
        family = "qwen3" if has_norms else "qwen2" if has_bias else "llama"
    elif has_norms and not shared:
        family = "qwen3_moe"
    else:
        family = "qwen2_moe" if shared or has_bias or not renormalizes else "mixtral"
    if has_norms and not family.startswith("qwen3"):
        args.refuse("no family has it beside a shared expert", "qk_layernorm")
    if has_bias != family.startswith("qwen2"):
        args.defaults["add_qkv_bias"] = False
        args.refuse(f"the nearest family, {family}, has {'no ' if has_bias else ''}QKV biases", "add_qkv_bias")
    put("model_type", family, *filter(args.has, ("qk_layernorm", "add_qkv_bias", "num_experts")))
    if experts <= 1:
        return

    key = "intermediate_size" if family == "mixtral" else "moe_intermediate_size"
    put(key, args.count("moe_ffn_hidden_size") or mlp, "moe_ffn_hidden_size")
    if family != "mixtral":
        put("norm_topk_prob", renormalizes, "moe_router_pre_softmax")
    gate = "moe_shared_expert_gate"
    if family == "qwen2_moe":
        put("shared_expert_intermediate_size", shared or 0, "moe_shared_expert_intermediate_size", gate)
    if shared and not args.has(gate):
        args.defaults[gate] = False
        args.refuse("a shared expert that model.shape makes has a gate", gate)


def _deepseek_or_glm(args: SettingMap, put: Callable[..., None], mlp: int, experts: int) -> None:
    """The rest of the shape, for a model with latent attention or a sigmoid router."""
    if args.has("multi_latent_attention"):
        put("model_type", "deepseek_v3", "multi_latent_attention")
        put("q_lora_rank", args.count("q_lora_rank") or 0, "q_lora_rank")
        for name, key in _LATENT.items():
            put(key, args.count(name), name)
        args.carried("the latent vectors have norms", "qk_layernorm")
        if not args.has("qk_layernorm"):
            args.defaults["qk_layernorm"] = False
            args.refuse("a deepseek_v3 model's latent vectors have norms", "qk_layernorm")
        if args.get("norm_epsilon", float) != 1e-6:
            args.refuse("in a deepseek_v3 model, the latent vectors' norms have 1e-6", "norm_epsilon")
    else:
        put("model_type", "glm4_moe", "moe_router_score_function")
        put("use_qk_norm", args.has("qk_layernorm"), "qk_layernorm")
        put("attention_bias", args.has("add_qkv_bias"), "add_qkv_bias")
        args.put("model.rope.partial_rotary_factor", args.get("rotary_percent", float) or 1.0, "rotary_percent")
    if experts <= 1:
        put("first_k_dense_replace", args.count("num_layers"), "num_layers")
        return
    if args.get("moe_router_score_function", str) == "sigmoid":
        args.carried("the family has it too", "moe_router_score_function")
    else:
        args.refuse("beside latent attention, the router's scores are sigmoids", "moe_router_score_function")
    args.skip("a sigmoid router has no softmax", "moe_router_pre_softmax")
    width, top_k = args.count("moe_ffn_hidden_size") or mlp, args.count("moe_router_topk")
    put("norm_topk_prob", top_k > 1)
    put("moe_intermediate_size", width or None, "moe_ffn_hidden_size")
    put(
        "routed_scaling_factor",
        args.get("moe_router_topk_scaling_factor", float) or 1.0,
        "moe_router_topk_scaling_factor",
    )
    shared = args.count("moe_shared_expert_intermediate_size") or 0
    put("n_shared_experts", -(-shared // width) if width else None, "moe_shared_expert_intermediate_size")
    if width and shared % width:
        args.refuse("the shared expert is a multiple of the others' size", "moe_shared_expert_intermediate_size")
    if args.has("moe_shared_expert_gate"):
        args.refuse("beside a sigmoid router, the shared expert has no gate", "moe_shared_expert_gate")
    top_groups = args.count("moe_router_group_topk")
    groups = args.count("moe_router_num_groups") if top_groups else 1
    put("n_group", groups, "moe_router_num_groups")
    put("topk_group", top_groups or 1, "moe_router_group_topk")
    if top_groups and top_groups != groups and top_k // top_groups != 2:
        args.refuse("groups of experts are ranked by their best two", "moe_router_group_topk")
    if (dense := _leading_dense(str(args.raw("moe_layer_freq") or 1))) is None:
        args.refuse("beside a sigmoid router, only the first layers can be dense", "moe_layer_freq")
    put("first_k_dense_replace", dense or 0, "moe_layer_freq")


def _leading_dense(pattern: str) -> int | None:
    """The dense layers that a pattern such as `[0]*3+[1]*58` starts with. None if it has others, or another form."""
    if pattern == "1":
        return 0
    layers = ""
    for term in re.sub(r"\s", "", pattern).strip("()").split("+"):
        if not (match := re.fullmatch(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?", term)):
            return None
        layers += match[1].replace(",", "") * int(match[2] or 1)
    return None if "10" in layers else layers.count("0")


def _factor(args: SettingMap, has_checkpoint: bool) -> float | None:
    """The rope scaling factor that the run really had, if that can be told.

    Megatron once recorded the flag's factor and trained with 8. A checkpoint shows whether it is of that time.
    """
    factor, source = args.get("rope_scaling_factor", float), args.config.get("model.source")
    if not has_checkpoint or factor == 8:
        return factor
    with suppress(InputError, OSError, ValueError):
        if source and (iteration := find_iteration(Path(source).expanduser())):
            saved = MegatronCheckpoint(iteration).args
            return rope_factor(saved) if saved.use_rope_scaling and saved.rope_scaling_factor == factor else factor
    args.to_fill["model.rope.factor"] = (
        f"only the checkpoint can tell whether it was trained with {factor:g}, or with 8 as in older Megatron"
    )
    return None


def _rope(args: SettingMap, has_checkpoint: bool) -> None:
    """Fills `model.rope`."""
    args.copy({"rotary_base": ("model.rope.rope_theta", int)})
    rope: dict[str, object] = {}
    if args.has("multi_latent_attention") and args.get("rope_type", str) in (None, "yarn"):
        names = ["rope_type", "rotary_scaling_factor"]
        factor, everywhere = args.get(names[1], float) or 1.0, args.get("mscale_all_dim", float) or 0
        up, down = (1 + 0.1 * each * math.log(max(factor, 1)) for each in (args.get("mscale", float), everywhere))
        rope = {"rope_type": "yarn", "factor": factor}
        length = "original_max_position_embeddings"
        args.put(f"model.rope.{length}", args.count(length) or 4096, length)
        args.put("model.rope.attention_factor", up / down, "mscale")
        args.put("model.rope.mscale_all_dim", everywhere or None, "mscale_all_dim")
    elif args.has("use_rope_scaling"):
        names = ["use_rope_scaling", "rope_scaling_factor"]
        rope = {"rope_type": "llama3", "factor": _factor(args, has_checkpoint), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    elif args.has("rotary_seq_len_interpolation_factor"):
        names = ["rotary_seq_len_interpolation_factor"]
        rope = {"rope_type": "linear", "factor": args.get(names[0], float)}
    for key, value in rope.items():
        args.put(f"model.rope.{key}", value, names[-1] if key == "factor" else names[0])
    args.mark_known("rope_scaling_factor")


def _tokenizer(args: SettingMap, has_checkpoint: bool) -> None:
    """The rules for the tokenizer and the vocabulary's size."""
    kind, size = args.get("tokenizer_type", str), args.count("vocab_size")
    if args.has("vocab_file") and kind in (None, "GPT2BPETokenizer"):
        names = ("vocab_file", "merge_file")
        vocabulary, merges = (Path(args.get(name, str) or "") for name in names)
        args.put("model.tokenizer", str(vocabulary), "tokenizer_type", *names)
        usual = vocabulary.parent / vocabulary.name.replace("vocab.json", "merges.txt")
        if merges != usual and not args.is_unread(*names):
            action = f"Copy {vocabulary} and {merges} to vocab.json and merges.txt, and set model.tokenizer."
            args.actions.append(action)
    elif kind in _TOKENIZERS or (kind is None and args.has("tokenizer_model")):
        args.put("model.tokenizer", args.get("tokenizer_model", str), "tokenizer_type", "tokenizer_model")
    elif kind == "NullTokenizer":
        args.skip("tokenised data needs no tokenizer", "tokenizer_type")
        eod = args.get("null_tokenizer_eod_id", int)
        args.put("data.eod", size and size - 1 if eod is None else eod, "vocab_size", "null_tokenizer_eod_id")
    elif kind:
        reason = "model.tokenizer takes Hugging Face's, SentencePiece's and GPT-2's"
        args.refuse(reason, "tokenizer_type", "tokenizer_model")
    if has_checkpoint:
        return

    multiple = args.count("make_vocab_size_divisible_by") * args.count("tensor_model_parallel_size")
    if args.has("padded_vocab_size"):
        args.copy({"padded_vocab_size": ("model.shape.vocab_size", int)})
    elif args.has("vocab_size"):
        padded = size and -(-size // multiple) * multiple
        args.put("model.shape.vocab_size", padded, "vocab_size", "make_vocab_size_divisible_by", note="padded")
    elif "model.tokenizer" not in args.config:
        args.to_fill.setdefault("model.tokenizer", "the tokenizer, or else model.shape.vocab_size")
    if not args.has("vocab_size"):
        args.skip("a vocabulary of any size can be split", "make_vocab_size_divisible_by")
