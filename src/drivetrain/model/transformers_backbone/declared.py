"""The `ModelSpec` of a transformers model: its sizes and its cost, counted from its modules."""

import copy
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from torch import nn

from drivetrain.errors import InputError
from drivetrain.model.classifier import label_count
from drivetrain.model.layer_specs import AttentionSpec, LayerSpec, MlpSpec
from drivetrain.model.names import EMBEDDING, HEAD, VISION
from drivetrain.model.spec import BlockCost, ModelSpec, TransformersSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.hooks import rope_switches

UNLIMITED = 2**20
"""The context of a model that names none."""
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_experts_per_token", "top_k")
_UNFUSED = ("NewGELUActivation", "FastGELUActivation", "XIELUActivation")
_EXPERT = re.compile(r"\.(experts|input_linear|output_linear)\.")


def declared_spec(config: build.Config, reason: str) -> ModelSpec:
    """The spec before any check, so with none of the fast paths. `reason` says why our decoder does not run it."""
    model = build.skeleton(config)
    text, names, head = model.config.get_text_config(), build.canonical_names(model), model.get_output_embeddings()
    if model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} has an encoder and a decoder, and only a decoder can be trained")
    embedding = model.get_input_embeddings().weight
    blocks = build.find_blocks(model, build.language_model(model))
    hidden_size, heads = _size(text, "hidden_size") or embedding.shape[1], _size(text, "num_attention_heads") or 1
    kv_heads = _size(text, "num_key_value_heads") or heads
    cost, has_experts = _block_cost(model, blocks, hidden_size)
    kinds = getattr(text, "layer_types", None) or ["sliding"] * len(blocks)
    windows = [_size(text, "sliding_window") if "sliding" in str(kind) else None for kind in kinds]
    windows = (windows + [None] * max(len(blocks), 1))[: max(len(blocks), 1)]
    head_dim = -(-min(_size(text, "head_dim") or max(hidden_size // heads, 1), 512) // 2) * 2
    sizes = heads, kv_heads if heads % kv_heads == 0 else heads, head_dim
    mlp, state = MlpSpec(_size(text, "intermediate_size") or 4 * hidden_size), model.state_dict(keep_vars=True)
    return ModelSpec(
        vocab_size=_size(text, "vocab_size") or len(embedding),
        hidden_size=hidden_size,
        layers=tuple(LayerSpec(AttentionSpec(*sizes, window), mlp) for window in windows),
        rope=copy.deepcopy(getattr(text, "rope_parameters", None) or {}),
        context_length=_size(text, "max_position_embeddings", "max_seq_len", "max_target_positions") or UNLIMITED,
        init_std=getattr(text, "initializer_range", None) or 0.02,
        tied_embeddings=getattr(head, "weight", None) is embedding,
        num_labels=label_count(config),
        config=copy.deepcopy(config),
        transformers=TransformersSpec(reason, cost, has_experts, min(rope_switches(model).values(), default=None)),
        frozen=frozenset(own for name, own in names.items() if own.startswith(VISION) or not state[name].requires_grad),
    )


def _size(config: Any, *keys: str) -> int | None:
    """The first of these settings that is a positive whole number for the whole model."""
    for key in keys:
        with suppress(Exception):  # one that differs between layers cannot be read
            if type(value := getattr(config, key)) is int and value > 0:
                return value
    return None


def _block_cost(model: build.Model, blocks: dict[str, nn.Module], hidden_size: int) -> tuple[BlockCost, bool]:
    """The average block's cost, and whether any has routed experts."""
    text, count = model.config.get_text_config(), max(len(blocks), 1)
    top_k = _size(text, *_TOP_K) or 2
    parameters = {name: p for path, block in blocks.items() for name, p in block.named_parameters(prefix=path)}
    active = outputs = 0.0
    has_experts = False
    for name, parameter in parameters.items():
        if parameter.ndim == 3 and _EXPERT.search(name) and len(parameter):
            has_experts = True
            active += min(top_k, len(parameter)) * parameter[0].numel()
            outputs += min(top_k, len(parameter)) * max(parameter.shape[1:])
        else:
            active += parameter.numel()
    adaptable, layers = Counter[str](), build.linear_layers(model)
    for path, layer in layers.items():
        adaptable[path.rpartition(".")[2]] += sum(build.linear_sizes(layer))
        outputs += build.linear_sizes(layer)[1]

    modules = [module for block in blocks.values() for module in block.modules()]
    norms = sum("Norm" in type(module).__name__ for module in modules)
    activations = 1.5 * outputs + 1.5 * norms * hidden_size + sum(map(_scan_values, modules))
    if any(type(module).__name__ in _UNFUSED for module in modules):  # each of its operators keeps a copy
        activations += 4 * count * max((build.linear_sizes(each)[1] for each in layers.values()), default=0)
    names, inside = build.canonical_names(model), set(map(id, parameters.values()))
    others = [(names[name], p) for name, p in model.named_parameters() if id(p) not in inside]
    outside = sum(p.numel() for name, p in others if name not in (EMBEDDING, HEAD) and not name.startswith(VISION))
    sizes = [parameter.numel() for parameter in parameters.values()]
    shares = {name: size / count for name, size in adaptable.items()}
    cost = BlockCost(
        sum(sizes) / count, max(active / count, 1), max(sizes, default=0), activations / count, shares, outside
    )
    return cost, has_experts


def _scan_values(module: Any) -> float:
    """What a recurrent layer keeps for a token, where transformers scans in torch for want of the layer's kernels."""
    heads, chunk = _size(module, "num_heads", "num_v_heads"), _size(module, "chunk_size")
    if (state := _size(module, "ssm_state_size")) and (width := _size(module, "intermediate_size")):
        return 6 * heads * (chunk + state) + 8 * width if heads and chunk else 6 * width * state
    return heads * (16 * width + 6 * 64) if heads and (width := _size(module, "head_v_dim")) else 0


def dropouts(config: build.Config) -> list[str]:
    """The keys that ask for dropout or other noise in training, at any depth of a config."""
    found = [key for value in config.values() if isinstance(value, dict) for key in dropouts(value)]
    noise = re.compile(r"dropout|pdrop|layerdrop|jitter|drop_path")
    return sorted(
        {*found, *(k for k, v in config.items() if noise.search(str(k)) and type(v) in (int, float) and v > 0)}
    )
