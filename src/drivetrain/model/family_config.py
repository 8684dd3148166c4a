"""Reads a Hugging Face config as a `ModelSpec`, and refuses what the decoder would get wrong."""

import copy
import re
from typing import Any

from drivetrain.config.model import ModelConfig, RopeConfig
from drivetrain.errors import InputError
from drivetrain.model.classifier import label_count
from drivetrain.model.families import FAMILIES
from drivetrain.model.families.family import Config, Family, Unsupported
from drivetrain.model.layer_specs import NormSpec
from drivetrain.model.rope import SCALINGS
from drivetrain.model.spec import ModelSpec

# Settings that change the arithmetic, with the values that the decoder implements.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
_SIZE = re.compile(r"vocab_size|(hidden|\w*intermediate)_size|num_(hidden_layers|\w+_heads)|\w*head_dim|n_group")
_ROPE_NEEDS = {"linear": ["factor"], "yarn": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
_ROPE_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # under another scaling


def standard_config(config: Config, settings: ModelConfig) -> Config:
    """The config with its family's defaults, today's spellings and the user's overrides."""
    sizes = settings.shape.model_dump(exclude_none=True)
    config = resized(config, sizes) if sizes else config
    if not isinstance(kind := config.get("model_type"), str) or kind not in FAMILIES:
        raise Unsupported(f"the model type {kind!r}")
    family = FAMILIES[kind]
    if (found := config.get("architectures") or [family.architecture]) != [family.architecture] and not label_count(
        config
    ):
        raise Unsupported(f"the architecture {found}")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}) and not family.ships_code:
        raise Unsupported("a model with its own code (auto_map)")
    whole_rope = {} if family.partial_rope else {"partial_rotary_factor": (1,)}
    for key, allowed in {**_REQUIRED, **whole_rope, **family.required}.items():
        if config.get(key) is not None and config[key] not in allowed:
            raise Unsupported(f"{key} = {config[key]!r:.80}")

    usable = (
        {*_complete({"model_type": kind}), *family.keys, "head_dim", "intermediate_size", "tie_word_embeddings"}
        if sizes
        else ()
    )
    if unknown := [key for key in sizes if key not in usable or key in family.derived]:
        raise InputError(f"a {kind} model has no {unknown[0]}; set model.shape.model_type")
    config = _complete(config | {"architectures": found})
    if family.learned_positions:
        return _with_positions(config, family, settings)
    overrides, unscaled = settings.rope.model_dump(exclude_none=True), _unscaled_context(config)
    scaled_already = config["rope_parameters"].get("rope_type", "default") != "default"
    before = {key: value for key, value in config["rope_parameters"].items() if key != "type" and value is not None}
    config["rope_parameters"] = rope = _rope(config, dict(before), overrides, unscaled)
    if rope.get("partial_rotary_factor", 1) != 1 and not family.partial_rope:
        raise Unsupported(f"partial_rotary_factor = {rope['partial_rotary_factor']}")
    if "partial_rotary_factor" in overrides:
        config["partial_rotary_factor"] = overrides["partial_rotary_factor"]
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
    family = FAMILIES[config["model_type"]]
    config = config | {key: config[own] for key, own in family.keys.items() if own in config}
    rope, context = config.get("rope_parameters") or {}, config["max_position_embeddings"]
    if rope.get("rope_type") == "yarn":  # the Qwen models' instructions add YaRN and leave the length as it was
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    for key, size in config.items():
        if _SIZE.fullmatch(key) and type(size) is int and size < (0 if key.startswith("shared_") else 1):
            raise InputError(f"{family.keys.get(key, key)} is {size}")
    pad = None if family.learned_positions else config.get("pad_token_id")  # GPT-2's embedding has no padding row
    try:
        layers = tuple(family.layer(config, index) for index in range(config["num_hidden_layers"]))
    except (IndexError, KeyError, TypeError) as error:
        raise InputError(f"config.json does not describe each layer: {type(error).__name__}: {error}") from error
    spec = ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        layers=layers,
        rope=rope,
        context_length=context,
        init_std=config["initializer_range"],
        tied_embeddings=config["tie_word_embeddings"] and not label_count(config),
        num_labels=label_count(config),
        norm=NormSpec(config["rms_norm_eps"], family.norm),
        family=family.model_type,
        learned_positions=family.learned_positions,
        unused_layers=config.get("num_nextn_predict_layers", config.get("num_mtp_layers")) or 0,
        padding_id=pad % config["vocab_size"] if pad is not None and pad < config["vocab_size"] else None,
    )
    if spec.moe and not 1 <= spec.moe.top_k <= spec.moe.num_experts:
        raise InputError(f"num_experts_per_tok is {spec.moe.top_k}, with {spec.moe.num_experts} experts")
    return spec


def exported_config(config: Config) -> Config:
    """The config with the old rope spelling too.

    transformers 4 and other readers would silently use a base of 10,000 without it.
    """
    rope = config["rope_parameters"]
    config = config | {key: rope[key] for key in rope.keys() & {"partial_rotary_factor"}}
    return config | {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}


def resized(config: Config, sizes: Config) -> Config:
    """The config with new sizes, and without what followed from the old ones."""
    old, new = (FAMILIES.get(str(each.get("model_type"))) for each in (config, config | sizes))
    common = {own: key for key, own in old.keys.items()} if old else {}
    stale = {"architectures", "layer_types", *(old.derived if old else ())}
    stale |= {"head_dim"} if sizes.keys() & {"hidden_size", "num_attention_heads"} else set()
    stale |= {"num_local_experts"} if "num_experts" in sizes else set()
    config = {common.get(key, key): value for key, value in config.items() if key not in stale} | sizes
    config |= {"q_lora_rank": None} if sizes.get("q_lora_rank") == 0 else {}
    heads = config.get("num_attention_heads")
    if heads and not config.get("head_dim") and heads > config.get("hidden_size", heads):
        raise InputError(f"a hidden_size of {config['hidden_size']} is too small for {heads} attention heads")
    if heads and not config.get("head_dim") and "hidden_size" in config:  # some families' default is a constant
        config["head_dim"] = config["hidden_size"] // heads
    config = {"num_key_value_heads": heads} | config
    return {new.keys.get(key, key): value for key, value in config.items() if key not in new.derived} if new else config


def _with_positions(config: Config, family: Family, settings: ModelConfig) -> Config:
    """The config of a model with learned positions, whose number can be set only for random weights."""
    if settings.rope != RopeConfig():
        raise InputError(f"model.rope has no effect: a {family.model_type} model has learned positions")
    key = family.keys["max_position_embeddings"]
    if settings.init == "pretrained" and settings.context_length not in (None, config[key]):
        raise InputError(f"model.context_length cannot change: the model has learned {config[key]:,} positions")
    return {name: value for name, value in config.items() if name != "rope_parameters"} | {
        key: settings.context_length or config[key]
    }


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
        rope = {key: rope[key] for key in _ROPE_KEPT if key in rope}
    rope |= overrides
    kind = rope.get("rope_type")
    if kind not in SCALINGS:
        raise Unsupported(f"the rope type {kind!r} (there are {', '.join(SCALINGS)})")
    usable = {"rope_type", "rope_theta", "partial_rotary_factor", *_ROPE_NEEDS.get(kind, [])}
    if kind in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", unscaled)
        usable.add("original_max_position_embeddings")
    if kind == "yarn":
        usable |= {"beta_fast", "beta_slow", "attention_factor"} | (
            {"mscale_all_dim"} if "kv_lora_rank" in config else set()
        )
        if "rope_type" not in overrides:
            rope.setdefault("factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"])
    if unused := sorted(overrides.keys() - usable):
        raise InputError(f"model.rope.{unused[0]} has no effect on {kind} rope; set model.rope.rope_type")
    if missing := [key for key in _ROPE_NEEDS.get(kind, []) if key not in rope]:
        raise InputError(f"{kind} rope needs {', '.join(f'model.rope.{key}' for key in missing)}")
    return rope
