"""Chooses whose code runs a model, ours or transformers', and reads its config for that one."""

import copy
from dataclasses import replace

from drivetrain.config.model import ModelConfig, RopeConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.errors import InputError
from drivetrain.model import family_config
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.families import FAMILIES
from drivetrain.model.families.family import Config, Unsupported
from drivetrain.model.names import VISION
from drivetrain.model.places import places_of
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.declared import declared_spec
from drivetrain.model.vision import with_tower

_WITH_OUR_DECODER: dict[str, Config] = {
    **{kind: {} for kind in ("llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl", "mistral3")},
    "qwen2_vl": {"model_type": "qwen2"},
    "qwen2_5_vl": {"model_type": "qwen2"},
    "qwen3_vl": {"model_type": "qwen3"},
    "qwen3_vl_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True},  # its router ignores that key
    "qwen3_5": {},
    "qwen3_5_moe": {},
}
"""The vision-language models whose features go to our decoder, with what makes their text config one of a family's."""
_PLAIN = ModelConfig(source="any")


def standard_config(config: Config, settings: ModelConfig) -> Config:
    """The config with the user's overrides. One of our families' also gets its defaults and today's spellings."""
    config = _dequantized(config)
    try:
        standard = family_config.standard_config(config, settings)
        family_config.read_spec(standard)
        return standard
    except Unsupported as reason:
        if settings.shape.model_type in FAMILIES and settings.implementation != "transformers":
            raise InputError(f"with this model.shape, our decoder does not have {reason}") from None
        if settings.implementation == "native" and str(config.get("model_type")) not in _WITH_OUR_DECODER:
            raise _not_native(reason) from None

    config, sizes = copy.deepcopy(config), settings.shape.model_dump(exclude_none=True)
    if "model_type" in sizes:
        config = family_config.resized(config, sizes)
    build.model_class(config)
    text, complete = build.text_config(config), build.config_object(config).get_text_config()
    if settings.rope != RopeConfig() and str(config["model_type"]).startswith("qwen3_5"):
        alone = complete.to_dict() | {"architectures": None}
        scaled = family_config.standard_config(alone, _PLAIN.model_copy(update={"rope": settings.rope}))
        text |= {key: scaled[key] for key in ("rope_parameters", "max_position_embeddings")}
    elif settings.rope != RopeConfig():
        raise InputError(f"model.rope is only for {', '.join(FAMILIES)}; change the rope in a copy of config.json")
    if sizes:
        known = type(complete)()
        if unknown := [key for key in sizes if not hasattr(known, key) and key != "head_dim"]:
            raise InputError(f"a {config['model_type']} model has no {unknown[0]}; set model.shape.model_type")
        resized = {
            complete.attribute_map.get(key, key): value for key, value in family_config.resized(text, sizes).items()
        }
        text.clear()
        text |= resized
    if settings.context_length:
        if not getattr(complete, "rope_parameters", None):
            raise InputError(f"model.context_length needs rope, which a {config['model_type']} model does not have")
        text["max_position_embeddings"] = settings.context_length
    text.setdefault("vocab_size", complete.vocab_size)
    return config


def read_spec(config: Config, implementation: str = "auto", vision: VisionConfig | None = None) -> ModelSpec:
    """The `ModelSpec` of a config that `standard_config` has made. Without `vision`, any tower is left unused."""
    if implementation == "transformers":
        spec = declared_spec(config, "model.implementation says so")
    else:
        try:
            spec = _native_spec(config)
        except Unsupported as reason:
            if implementation == "native":
                raise _not_native(reason) from None
            spec = declared_spec(config, f"our decoder does not have {reason}")
    return with_tower(spec, vision) if vision and spec.config else spec


def exported_config(config: Config) -> Config:
    """The config as an export has it. It names no code of its own, since none is exported."""
    config = {key: value for key, value in config.items() if key != "auto_map"}
    is_ours = config["model_type"] in FAMILIES and "rope_theta" in (config.get("rope_parameters") or ())
    return family_config.exported_config(config) if is_ours else config


def _dequantized(config: Config) -> Config:
    """The config without `quantization_config`, if that names a form which is widened as it is read."""
    if stored := config.get("quantization_config"):
        method = stored.get("quant_method") if isinstance(stored, dict) else None
        if not _is_readable(method, stored):
            read = "only block-FP8, MXFP4, bitsandbytes' forms and compressed-tensors' weight-only ones are read"
            raise InputError(f"its weights are quantised (quantization_config) by {method!r:.40}, and {read}")
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _is_readable(method: object, settings: Config) -> bool:
    if method == "compressed-tensors":
        groups = settings.get("config_groups")
        changes_more = any(settings.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config"))
        if changes_more or not isinstance(groups, dict):
            return False
        return all(isinstance(group, dict) and not group.get("input_activations") for group in groups.values())
    return method in ("mxfp4", "bitsandbytes") or (method == "fp8" and bool(settings.get("weight_block_size")))


def _native_spec(config: Config) -> ModelSpec:
    if config["model_type"] not in _WITH_OUR_DECODER:
        return family_config.read_spec(family_config.standard_config(config, _PLAIN))

    model = build.skeleton(config)
    text = model.config.get_text_config().to_dict() | _WITH_OUR_DECODER[config["model_type"]]
    text["tie_word_embeddings"] = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    text["architectures"], sections = None, text["rope_parameters"].pop("mrope_section", None)
    text["rope_parameters"].pop("mrope_interleaved", None)
    spec = family_config.read_spec(family_config.standard_config(text, _PLAIN))
    names = set(build.canonical_names(model, True).values())
    places = places_of(canonical_shapes(spec), FAMILIES[spec.family], stacked=True)
    if not names.issuperset(place.stored for place in places.values()):
        raise Unsupported(f"a {spec.family} model behind a vision tower")
    rope = getattr(build.language_model(model), "rotary_emb", None)
    interleaved = config["model_type"].startswith("qwen3")
    axes = _mrope_axes(getattr(rope, "mrope_section", sections), spec.rotary_dim // 2, interleaved)
    frozen = frozenset(name for name in names if name.startswith(VISION))
    return replace(spec, config=copy.deepcopy(config), mrope_axes=axes, frozen=frozen)


def _mrope_axes(sections: list[int] | None, pairs: int, interleaved: bool) -> tuple[int, ...]:
    """Each frequency's axis. Qwen2-VL gives each axis a run of them, and Qwen3's deal them out in turn."""
    if not sections:
        return ()
    if interleaved:
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    if sum(sections) != pairs:
        raise InputError(f"mrope_section adds up to {sum(sections)}, but a head has {pairs} pairs of channels")
    return tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))


def _not_native(reason: Unsupported) -> InputError:
    ours = f"its families are {', '.join(FAMILIES)}"
    return InputError(f'model.implementation is "native", but our decoder does not have {reason}; {ours}')
