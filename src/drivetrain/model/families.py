"""Reads a Hugging Face config as a `ModelSpec`, and refuses what the decoder would get wrong."""

import copy
from dataclasses import replace
from typing import Any

from drivetrain.config.model import ModelConfig
from drivetrain.errors import InputError
from drivetrain.model.rope import SCALINGS
from drivetrain.model.spec import ModelSpec, MoeSpec

FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
}

UNGATED_KEY = "shared_expert_gated"
"""False in the config of a Qwen2-MoE whose shared expert has no gate. transformers ignores the key."""

# Settings that change the arithmetic, with the values that the decoder implements.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
_ROPE_NEEDS = {"linear": ["factor"], "yarn": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}

Config = dict[str, Any]


class Unsupported(InputError):
    """Our decoder cannot run this model. The message names the part of its config that rules it out."""


def standard_config(config: Config, settings: ModelConfig) -> Config:
    """The config with its family's defaults, today's spellings and the user's overrides."""
    sizes = settings.shape.model_dump(exclude_none=True)
    config = resized(config, sizes) if sizes else config
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise Unsupported(f"the model type {family!r}")
    architecture = f"{FAMILIES[family]}ForCausalLM"
    if (found := config.get("architectures") or [architecture]) != [architecture]:
        raise Unsupported(f"the architecture {found}")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise Unsupported("a model with its own code (auto_map)")
    for key, allowed in _REQUIRED.items():
        if config.get(key) is not None and config[key] not in allowed:
            raise Unsupported(f"{key} = {config[key]!r:.80}")

    usable = _complete({"model_type": family}).keys() | {"head_dim", "tie_word_embeddings"} if sizes else ()
    if "num_local_experts" in usable:
        usable = {*usable, "num_experts"}
    if unknown := [key for key in sizes if key not in usable]:
        raise InputError(f"a {family} model has no {unknown[0]}; set model.shape.model_type")
    config = _complete(config | {"architectures": [architecture]})
    overrides, unscaled = settings.rope.model_dump(exclude_none=True), _unscaled_context(config)
    scaled_already = config["rope_parameters"].get("rope_type", "default") != "default"
    before = {key: value for key, value in config["rope_parameters"].items() if key != "type" and value is not None}
    config["rope_parameters"] = rope = _rope(config, dict(before), overrides, unscaled)
    if settings.context_length:
        config["max_position_embeddings"] = settings.context_length
    elif overrides.keys() & {"factor", "rope_type", "original_max_position_embeddings"}:
        original = rope.get("original_max_position_embeddings", unscaled)
        length, longest = int(original * rope.get("factor", 1)), config["max_position_embeddings"]
        if not scaled_already:
            config["max_position_embeddings"] = max(longest, length)
        elif rope != before:
            config["max_position_embeddings"] = length
    return config


def read_spec(config: Config) -> ModelSpec:
    """The `ModelSpec` of a config that `standard_config` has made."""
    family, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and config["attention_bias"]
    rope, context, pad = config["rope_parameters"], config["max_position_embeddings"], config.get("pad_token_id")
    if rope["rope_type"] == "yarn":  # the Qwen models' instructions add YaRN and leave the length as it was
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads"):
        if config[key] < 1:
            raise InputError(f"{key} is {config[key]}")
    spec = ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=width,
        intermediate_size=config["intermediate_size"],
        num_heads=heads,
        num_kv_heads=config["num_key_value_heads"],
        head_dim=config.get("head_dim") or width // heads,
        sliding_windows=_windows(config),
        rope=rope,
        context_length=context,
        norm_eps=config["rms_norm_eps"],
        init_std=config["initializer_range"],
        tied_embeddings=config["tie_word_embeddings"],
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=attention_bias or family == "qwen2" or (family == "qwen2_moe" and config["qkv_bias"]),
        out_bias=attention_bias,
        mlp_bias=family == "llama" and config["mlp_bias"],
        padding_id=pad % config["vocab_size"] if pad is not None and pad < config["vocab_size"] else None,
        moe=_moe_spec(config),
    )
    if spec.num_heads % spec.num_kv_heads or spec.head_dim % 2:
        raise Unsupported(f"{spec.num_heads} heads of size {spec.head_dim} over {spec.num_kv_heads} key-value heads")
    return spec


def exported_config(config: Config) -> Config:
    """The config with the old rope spelling too.

    transformers 4 and other readers would silently use a base of 10,000 without it.
    """
    rope = config["rope_parameters"]
    return config | {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}


def resized(config: Config, sizes: Config) -> Config:
    """The config with new sizes, and without what followed from the old ones."""
    stale = {"architectures", "layer_types"}
    stale |= {"head_dim"} if sizes.keys() & {"hidden_size", "num_attention_heads"} else set()
    stale |= {"num_local_experts"} if "num_experts" in sizes else set()
    config = {key: value for key, value in config.items() if key not in stale} | sizes
    if config.get("model_type") == "mixtral" and "num_experts" in config:
        config["num_local_experts"] = config.pop("num_experts")
    heads = config.get("num_attention_heads")
    if heads and not config.get("head_dim") and heads > config.get("hidden_size", heads):
        raise InputError(f"a hidden_size of {config['hidden_size']} is too small for {heads} attention heads")
    if heads and not config.get("head_dim") and "hidden_size" in config:  # some families' default is a constant
        config["head_dim"] = config["hidden_size"] // heads
    return {"num_key_value_heads": heads} | config


def _complete(config: Config) -> Config:
    """The config as transformers reads it, with its family's defaults."""
    from transformers import CONFIG_MAPPING

    try:
        complete = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config)).to_diff_dict()
    except Exception as error:  # its validators raise several unrelated types
        raise InputError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    return {key: value for key, value in complete.items() if key not in ("rope_theta", "auto_map", "_name_or_path")}


def _unscaled_context(config: Config) -> int:
    """The context length before any rope scaling."""
    rope, length = config["rope_parameters"], config["max_position_embeddings"]
    if rope.get("rope_type") == "linear":
        return max(1, round(length / (rope.get("factor") or 1)))
    return rope.get("original_max_position_embeddings") or length


def _rope(config: Config, rope: Config, overrides: Config, unscaled: int) -> Config:
    """The rope parameters with the user's overrides, each of which must have an effect."""
    if overrides.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
        rope = {"rope_theta": rope["rope_theta"]}
    rope |= overrides
    kind = rope.get("rope_type")
    if kind not in SCALINGS:
        raise Unsupported(f"the rope type {kind!r} (there are {', '.join(SCALINGS)})")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise Unsupported(f"partial_rotary_factor = {rope['partial_rotary_factor']}")
    usable = {"rope_type", "rope_theta", *_ROPE_NEEDS.get(kind, [])}
    if kind in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", unscaled)
        usable.add("original_max_position_embeddings")
    if kind == "yarn":
        usable |= {"beta_fast", "beta_slow", "attention_factor"}
        if "rope_type" not in overrides:
            rope.setdefault("factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"])
    if unused := sorted(overrides.keys() - usable):
        raise InputError(f"model.rope.{unused[0]} has no effect on {kind} rope; set model.rope.rope_type")
    if missing := [key for key in _ROPE_NEEDS.get(kind, []) if key not in rope]:
        raise InputError(f"{kind} rope needs {', '.join(f'model.rope.{key}' for key in missing)}")
    return rope


def _windows(config: Config) -> tuple[int | None, ...]:
    """Each layer's sliding window, or None."""
    family, kinds = config["model_type"], config.get("layer_types")
    window = None if family == "llama" else config.get("sliding_window") or None
    uniform = (window,) * config["num_hidden_layers"]
    if not kinds:
        return uniform
    windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
    per_layer = family in ("qwen2", "qwen3", "qwen2_moe")
    if set(kinds) - {"full_attention", "sliding_attention"} or not (per_layer or windows == uniform):
        raise Unsupported(f"layer_types = {sorted(set(kinds))} in a {family} model")
    return windows


def _moe_spec(config: Config) -> MoeSpec | None:
    """The model's experts, or None if it is dense."""
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    experts = config.get("num_local_experts") or config.get("num_experts")
    if family not in ("mixtral", "qwen2_moe", "qwen3_moe") or not experts:
        return None
    if not 1 <= config["num_experts_per_tok"] <= experts:
        raise InputError(f"num_experts_per_tok is {config['num_experts_per_tok']}, with {experts} experts")
    moe = MoeSpec(frozenset(layers), experts, config["num_experts_per_tok"], config["intermediate_size"], True)
    if family == "mixtral":
        return moe
    sparse = {layer for layer in layers if (layer + 1) % config["decoder_sparse_step"] == 0}
    return replace(
        moe,
        layers=frozenset(sparse - set(config["mlp_only_layers"])),
        intermediate_size=config["moe_intermediate_size"],
        renormalize=config["norm_topk_prob"],
        shared_intermediate_size=config["shared_expert_intermediate_size"] if family == "qwen2_moe" else 0,
        shared_gate=config.get(UNGATED_KEY, True),
    )
