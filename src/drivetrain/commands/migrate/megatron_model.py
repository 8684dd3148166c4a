"""Megatron's architecture and tokenizer flags."""

from contextlib import suppress
from pathlib import Path

from drivetrain.checkpoints.megatron.architecture import rope_factor
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint, find_iteration
from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.errors import InputError

_SIZES = {"num_layers": "num_hidden_layers", "hidden_size": "hidden_size", "num_attention_heads": "num_attention_heads"}
_SHAPE = """
    num_layers hidden_size num_attention_heads ffn_hidden_size kv_channels group_query_attention num_query_groups
    untie_* init_method_std norm_epsilon num_experts moe_router_topk moe_ffn_hidden_size moe_shared_expert_[ig]*
    moe_router_pre_softmax qk_layernorm add_qkv_bias *vocab_size* num_key_value_heads"""
_PARTS = {
    "position_embedding_type": ("rope", "positions are always rope"),
    "normalization": ("RMSNorm", "norms are always RMSNorm"),
    "swiglu": (True, "the MLP is always SwiGLU, never GELU"),
    "disable_bias_linear": (True, "linear layers have no bias"),
    "hidden_dropout": (0.0, "there is no dropout"),
    "attention_dropout": (0.0, "there is no dropout"),
}
_TOKENIZERS = ("HuggingFaceTokenizer", "Llama2Tokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer")


def architecture(args: SettingMap, has_checkpoint: bool) -> None:
    """The rules for the model and its tokenizer. A checkpoint brings its own shape."""
    if has_checkpoint and args.has("use_checkpoint_args"):
        names = args.matching(f"{' '.join(_PARTS)} *rope* rotary_*")
        args.skip("the checkpoint has the model's architecture", *names)
    else:
        _parts(args)
        _rope(args, has_checkpoint)
    if has_checkpoint:
        args.skip("the checkpoint has the model's shape", *args.matching(_SHAPE))
    else:
        _shape(args)
    args.copy({"max_position_embeddings": ("model.context_length", int)})
    _tokenizer(args, has_checkpoint)


def _parts(args: SettingMap) -> None:
    """Refuses the layers that the decoder does not have. Ours is a Llama, and Megatron's by default a GPT-2."""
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


def _shape(args: SettingMap) -> None:
    """Fills `model.shape`, with the nearest family."""

    def put(key: str, value: object, *names: str) -> None:
        args.put(f"model.shape.{key}", value, *names)

    for name, key in _SIZES.items():
        put(key, args.count(name), name)
    width = args.count("hidden_size") or 0
    mlp = args.count("ffn_hidden_size") or (width * 8 // 3 // 64 * 64 if args.has("swiglu") else 4 * width)
    put("intermediate_size", mlp or None, "ffn_hidden_size" if args.has("ffn_hidden_size") else "hidden_size")
    if args.has("group_query_attention"):
        put("num_key_value_heads", args.count("num_query_groups"), "group_query_attention", "num_query_groups")
    else:
        args.skip("Megatron ignores it without --group-query-attention", "num_query_groups")
        put("num_key_value_heads", args.count("num_key_value_heads"), "num_key_value_heads")
    put("head_dim", args.count("kv_channels"), "kv_channels")
    untie = "untie_embeddings_and_output_weights"
    put("tie_word_embeddings", not args.has(untie), untie)
    put("initializer_range", args.get("init_method_std", float), "init_method_std")
    put("rms_norm_eps", args.get("norm_epsilon", float), "norm_epsilon")

    has_norms, has_bias = args.has("qk_layernorm"), args.has("add_qkv_bias")
    experts = args.get("num_experts", int) or 1  # Megatron-DeepSpeed says 1 for a dense model
    shared = args.count("moe_shared_expert_intermediate_size")
    renormalizes = not args.has("moe_router_pre_softmax")
    if experts <= 1:
        family = "qwen3" if has_norms else "qwen2" if has_bias else "llama"
        args.skip("the model has no experts", *args.matching("moe_*"))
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

    put("num_experts", experts, "num_experts")
    put("num_experts_per_tok", args.count("moe_router_topk"), "moe_router_topk")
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
    if args.has("use_rope_scaling"):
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
