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


def architecture(sheet: SettingMap, has_checkpoint: bool) -> None:
    if has_checkpoint and sheet.has("use_checkpoint_args"):
        names = sheet.matching(f"{' '.join(_PARTS)} *rope* rotary_*")
        sheet.skip("the checkpoint has the model's architecture", *names)
    else:
        _parts(sheet)
        _rope(sheet, has_checkpoint)
    if has_checkpoint:
        sheet.skip("the checkpoint has the model's shape", *sheet.matching(_SHAPE))
    else:
        _shape(sheet)
    sheet.copy({"max_position_embeddings": ("model.context_length", int)})
    _tokenizer(sheet, has_checkpoint)


def _parts(sheet: SettingMap) -> None:
    """Ours is a Llama, and Megatron's by default a GPT-2."""
    if sheet.has("use_rotary_position_embeddings"):
        sheet.defaults["position_embedding_type"] = "rope"
        sheet.carried("the decoder has it too", "use_rotary_position_embeddings")
    sheet.skip("rope needs no learned positions", "no_position_embedding")
    changed: dict[str, None] = {}
    for name, (ours, why) in _PARTS.items():
        if sheet.get(name, type(ours)) == ours:
            sheet.carried("the decoder has it too", name)
        elif not sheet.is_unread(name):
            sheet.refuse(why, name)
            changed[why] = None
    if changed:
        sheet.actions.append(f"This config trains another architecture than the original: {'; '.join(changed)}.")


def _shape(sheet: SettingMap) -> None:
    def put(key: str, value: object, *names: str) -> None:
        sheet.put(f"model.shape.{key}", value, *names)

    for name, key in _SIZES.items():
        put(key, sheet.count(name), name)
    width = sheet.count("hidden_size") or 0
    mlp = sheet.count("ffn_hidden_size") or (width * 8 // 3 // 64 * 64 if sheet.has("swiglu") else 4 * width)
    put("intermediate_size", mlp or None, "ffn_hidden_size" if sheet.has("ffn_hidden_size") else "hidden_size")
    if sheet.has("group_query_attention"):
        put("num_key_value_heads", sheet.count("num_query_groups"), "group_query_attention", "num_query_groups")
    else:
        sheet.skip("Megatron ignores it without --group-query-attention", "num_query_groups")
        put("num_key_value_heads", sheet.count("num_key_value_heads"), "num_key_value_heads")
    put("head_dim", sheet.count("kv_channels"), "kv_channels")
    untie = "untie_embeddings_and_output_weights"
    put("tie_word_embeddings", not sheet.has(untie), untie)
    put("initializer_range", sheet.get("init_method_std", float), "init_method_std")
    put("rms_norm_eps", sheet.get("norm_epsilon", float), "norm_epsilon")

    has_norms, has_bias = sheet.has("qk_layernorm"), sheet.has("add_qkv_bias")
    experts = sheet.get("num_experts", int) or 1  # Megatron-DeepSpeed says 1 for a dense model
    shared = sheet.count("moe_shared_expert_intermediate_size")
    renormalizes = not sheet.has("moe_router_pre_softmax")
    if experts <= 1:
        family = "qwen3" if has_norms else "qwen2" if has_bias else "llama"
        sheet.skip("the model has no experts", *sheet.matching("moe_*"))
    elif has_norms and not shared:
        family = "qwen3_moe"
    else:
        family = "qwen2_moe" if shared or has_bias or not renormalizes else "mixtral"
    if has_norms and not family.startswith("qwen3"):
        sheet.refuse("no family has it beside a shared expert", "qk_layernorm")
    if has_bias != family.startswith("qwen2"):
        sheet.defaults["add_qkv_bias"] = False
        sheet.refuse(f"the nearest family, {family}, has {'no ' if has_bias else ''}QKV biases", "add_qkv_bias")
    put("model_type", family, *filter(sheet.has, ("qk_layernorm", "add_qkv_bias", "num_experts")))
    if experts <= 1:
        return

    put("num_experts", experts, "num_experts")
    put("num_experts_per_tok", sheet.count("moe_router_topk"), "moe_router_topk")
    key = "intermediate_size" if family == "mixtral" else "moe_intermediate_size"
    put(key, sheet.count("moe_ffn_hidden_size") or mlp, "moe_ffn_hidden_size")
    if family != "mixtral":
        put("norm_topk_prob", renormalizes, "moe_router_pre_softmax")
    gate = "moe_shared_expert_gate"
    if family == "qwen2_moe":
        put("shared_expert_intermediate_size", shared or 0, "moe_shared_expert_intermediate_size", gate)
    if shared and not sheet.has(gate):
        sheet.defaults[gate] = False
        sheet.refuse("a shared expert that model.shape makes has a gate", gate)


def _factor(sheet: SettingMap, has_checkpoint: bool) -> float | None:
    """Megatron once recorded the flag's factor and trained with 8. A checkpoint shows whether it is of that time."""
    factor, source = sheet.get("rope_scaling_factor", float), sheet.config.get("model.source")
    if not has_checkpoint or factor == 8:
        return factor
    with suppress(InputError, OSError, ValueError):
        if source and (iteration := find_iteration(Path(source).expanduser())):
            args = MegatronCheckpoint(iteration).args
            return rope_factor(args) if args.use_rope_scaling and args.rope_scaling_factor == factor else factor
    sheet.open["model.rope.factor"] = (
        f"only the checkpoint can tell whether it was trained with {factor:g}, or with 8 as in older Megatron"
    )
    return None


def _rope(sheet: SettingMap, has_checkpoint: bool) -> None:
    sheet.copy({"rotary_base": ("model.rope.rope_theta", int)})
    rope: dict[str, object] = {}
    if sheet.has("use_rope_scaling"):
        names = ["use_rope_scaling", "rope_scaling_factor"]
        rope = {"rope_type": "llama3", "factor": _factor(sheet, has_checkpoint), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    elif sheet.has("rotary_seq_len_interpolation_factor"):
        names = ["rotary_seq_len_interpolation_factor"]
        rope = {"rope_type": "linear", "factor": sheet.get(names[0], float)}
    for key, value in rope.items():
        sheet.put(f"model.rope.{key}", value, names[-1] if key == "factor" else names[0])
    sheet.consider("rope_scaling_factor")


def _tokenizer(sheet: SettingMap, has_checkpoint: bool) -> None:
    kind, size = sheet.get("tokenizer_type", str), sheet.count("vocab_size")
    if sheet.has("vocab_file") and kind in (None, "GPT2BPETokenizer"):
        names = ("vocab_file", "merge_file")
        vocabulary, merges = (Path(sheet.get(name, str) or "") for name in names)
        sheet.put("model.tokenizer", str(vocabulary), "tokenizer_type", *names)
        usual = vocabulary.parent / vocabulary.name.replace("vocab.json", "merges.txt")
        if merges != usual and not sheet.is_unread(*names):
            sheet.actions.append(
                f"Copy {vocabulary} and {merges} to vocab.json and merges.txt, and set model.tokenizer."
            )
    elif kind in _TOKENIZERS or (kind is None and sheet.has("tokenizer_model")):
        sheet.put("model.tokenizer", sheet.get("tokenizer_model", str), "tokenizer_type", "tokenizer_model")
    elif kind == "NullTokenizer":
        sheet.skip("tokenised data needs no tokenizer", "tokenizer_type")
        eod = sheet.get("null_tokenizer_eod_id", int)
        sheet.put("data.eod", size and size - 1 if eod is None else eod, "vocab_size", "null_tokenizer_eod_id")
    elif kind:
        sheet.refuse(
            "model.tokenizer takes Hugging Face's, SentencePiece's and GPT-2's", "tokenizer_type", "tokenizer_model"
        )
    if has_checkpoint:
        return

    multiple = sheet.count("make_vocab_size_divisible_by") * sheet.count("tensor_model_parallel_size")
    if sheet.has("padded_vocab_size"):
        sheet.copy({"padded_vocab_size": ("model.shape.vocab_size", int)})
    elif sheet.has("vocab_size"):
        padded = size and -(-size // multiple) * multiple
        sheet.put("model.shape.vocab_size", padded, "vocab_size", "make_vocab_size_divisible_by", note="padded")
    elif "model.tokenizer" not in sheet.config:
        sheet.open.setdefault("model.tokenizer", "the tokenizer, or else model.shape.vocab_size")
    if not sheet.has("vocab_size"):
        sheet.skip("a vocabulary of any size can be split", "make_vocab_size_divisible_by")
