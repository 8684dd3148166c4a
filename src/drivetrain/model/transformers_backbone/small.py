"""A narrow and shallow config of any of transformers' models, which `verify` runs in the place of a large one."""

import copy
import re
from typing import Any

from drivetrain.model.transformers_backbone.build import Config, config_object

_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|depth|num_blocks")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_WIDTH = ("hidden_size", "n_embd", "d_model", "embed_dim", "emb_dim", "embedding_dim")
_INNER = re.compile(r"\w*intermediate_size\w*|\w*ffn_hidden_size|\w*ffn_dim|n_inner|dff|d_inner|dim_ff|\w*_lora_rank")
_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_HEAD_DIM = 16


def small_config(config: Config, layers: int) -> Config:
    """The config with the same heads, experts and vocabulary, and at least that many layers, of every kind."""
    complete = config_object(config).to_dict()
    small = _shrunk(complete | {key: config[key] for key in ("architectures",) if key in config}, layers)
    if isinstance(text := small.get("text_config"), dict):  # a projector's output has the language model's width
        for part in (small, small.get("vision_config") or {}):
            wide = complete["text_config"].get("hidden_size")
            part |= {key: text["hidden_size"] for key in ("out_hidden_size", "projection_dim") if part.get(key) == wide}
    return small


def _shrunk(config: Config, layers: int) -> Config:
    parts = {
        key: _shrunk(value, layers) for key, value in config.items() if key.endswith("_config") and _is_config(value)
    }
    config = copy.deepcopy(config) | parts
    _fewer_layers(config, layers)
    heads = next((config[key] for key in _HEADS if type(config.get(key)) is int), None)
    for key in (key for key in _WIDTH if type(config.get(key)) is int):
        narrow = min(config[key], heads * _HEAD_DIM if heads else 64)
        _scale_mamba(config, config[key], narrow)
        config[key] = narrow
    if "attention_hidden_size" in config:  # Zamba's attention reads two states side by side
        config |= {"attention_hidden_size": 2 * config["hidden_size"], "attention_head_dim": 2 * _HEAD_DIM}
    if type(head_dim := config.get("head_dim")) is int and head_dim > _HEAD_DIM and "qk_rope_head_dim" not in config:
        config["head_dim"] = _HEAD_DIM
    rope = config.get("rope_parameters") or {}
    if sections := rope.get("mrope_section"):
        pairs = int(_HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - (len(sections) - 1) * (pairs // 3), *[pairs // 3] * (len(sections) - 1)]
    for key in ("long_factor", "short_factor") if rope.get("rope_type") == "longrope" else ():
        rope[key] = rope[key][: int(_HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2]
    if type(config.get("rotary_dim")) is int:
        config["rotary_dim"] = min(config["rotary_dim"], _HEAD_DIM // 2)
    for key in (key for key in config if _INNER.fullmatch(key) and type(config[key]) is int):
        config[key] = min(config[key], 64)
    return config


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) and not key.isdecimal() for key in value)


def _scale_mamba(config: Config, wide: int, narrow: int) -> None:
    """Keeps a Mamba-2 layer's heads as wide together as its input, which is a multiple of the model's width."""
    for heads, width in (
        ("mamba_n_heads", "mamba_d_head"),
        ("n_mamba_heads", "mamba_headdim"),
        ("num_heads", "head_dim"),
    ):
        expand = config.get("mamba_expand") or config.get("expand")
        if (
            expand
            and type(config.get(heads)) is type(config.get(width)) is int
            and config[heads] * config[width] == expand * wide
        ):
            config[heads], config[width] = expand * narrow // 8, 8


def _fewer_layers(config: Config, layers: int) -> None:
    """Keeps the first layers, and enough more to have one of each kind."""
    lists = [value for key, value in config.items() if isinstance(value, list) and re.search("layers?_|_layers?", key)]
    counts = [key for key in config if _DEPTH.fullmatch(key) and type(config[key]) is int]
    depth = config[counts[0]] if counts else len(config.get("layers_block_type") or ())
    kinds = [value for value in lists if len(value) == depth and isinstance(value[0] if value else 0, str)]
    kept = min(depth, max([layers, *(value.index(kind) + 1 for value in kinds for kind in value)]))
    for key, value in config.items():
        if key in counts:
            config[key] = min(value, kept)
        elif isinstance(value, list) and len(value) == depth and not key.endswith(("token_id", "_factor")):
            config[key] = value[:kept]
        elif isinstance(value, list) and re.search("layer|block_index|visual_index|attn_idx", key):
            config[key] = [item for item in value if not isinstance(item, int) or item < kept]
        elif key == "per_layer_config" and isinstance(value, dict):
            config[key] = {layer: own for layer, own in value.items() if int(layer) < kept}
        elif key == "num_kv_shared_layers" and value:
            config[key] = 0
        elif key in _DENSE_LAYERS and type(value) is int:
            config[key] = min(value, kept - 1)
