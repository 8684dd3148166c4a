"""Tiny random models of any of transformers' types, made from each type's default config."""

import re
from pathlib import Path

import torch
from transformers import AutoConfig

from drivetrain.checkpoints.transformers_weights import state_places
from drivetrain.model.transformers_backbone import build, small
from tests.support import tiny

_LIMITS = {
    r"num_attention_heads|n_heads?|num_heads|(decoder_|encoder_)?attention_heads|linear_num_value_heads": 4,
    r"num_key_value_heads|num_kv_heads|linear_num_key_heads|mamba_n_groups": 2,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size|encoder_hash_byte_group_vocab": tiny.VOCAB,
    r"sliding_window|attention_chunk_size": 7,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size|mamba_head_dim|mamba_num_heads": 8,
    r"linear_(key|value)_head_dim|hidden_size_per_layer_input": 16,
}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
CHANGES = {
    "bert": {"is_decoder": True},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "xlm": {"causal": True},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
    },
    "granite": {
        "logits_scaling": 4.0,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.5,
    },
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": _HYBRID, "logits_scaling": 2.0},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_offset": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "nemotron": {"num_key_value_heads": 2},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "d_model": 64},
    "xmod": {"default_language": "en_XX"},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
"""What a type's defaults lack, or leave at a value that would hide a fault."""
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA4 |= {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}, "final_logit_softcapping": 3.0}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
_AT_THAT_SIZE = {
    **dict.fromkeys(("gemma4", "gemma4_text"), _GEMMA4),
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "zamba": _ZAMBA | {"mamba_dt_rank": 4},
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [0, 2], "n_mamba_heads": 8, "mamba_headdim": 16, "adapter_rank": 4},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
    },
    "kolibri1_1": {"index_num_heads": 1},
    "xlnet": {"d_head": 16},
}


def tiny_config(kind, **changes):
    """A `config.json` with a few narrow layers of every kind that the type has."""
    defaults = AutoConfig.for_model(kind, **CHANGES.get(kind, {})).to_dict()
    config = small._shrunk(_limited(defaults), 2)
    build.text_config(config).update(_AT_THAT_SIZE.get(kind, {}) | changes)
    return config


def _limited(config):
    config = {key: _limited(value) if small._is_config(value) else value for key, value in config.items()}
    multi_head = config.get("num_key_value_heads", 0) == config.get("num_attention_heads")
    for key, value in config.items():
        if type(value) is int:
            config[key] = min([value, *(most for keys, most in _LIMITS.items() if re.fullmatch(keys, key))])
        if re.fullmatch(r"\w+_token_(id|index)|\w+_idx?|\w+_index", key) and type(value) is int and value >= tiny.VOCAB:
            config[key] = 340 + value % 50
    config |= {"num_key_value_heads": config["num_attention_heads"]} if multi_head else {}
    config |= {"is_decoder": True} if "is_decoder" in config else {}
    config |= {"eos_token_id": 2} if "eos_token_id" in config else {}
    return config


def save_random(config, folder, seed=0):
    """Writes a model in which every tensor counts: none is left at zero or one, and recurrences forget slowly."""
    torch.manual_seed(seed)
    kind, settings = build.model_class(config), build.config_object(config)
    model = kind._from_config(settings if isinstance(settings, kind.config_class) else settings.get_text_config())
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                tensor.fill_(-3)
            if name.endswith("q_norm.weight") and "gemma4" in config["model_type"]:
                tensor.fill_(0.25)  # its attention has no other scale, and at 1 fp32's own rounding passes 1e-5
            if tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * (0.05 if tensor.ndim > 1 else 0.1)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer += 0.05 * torch.randn_like(buffer)
    model.float().save_pretrained(folder)
    return Path(folder)


def make_model(folder, kind, seed=0, **changes):
    save_random(tiny_config(kind, **changes), folder, seed)
    tiny.make_tokenizer().save_pretrained(folder)
    return Path(folder)


def oracle(folder):
    """The model as a user loads it, with eager attention and experts."""
    kind = build.model_class(AutoConfig.from_pretrained(folder).to_dict())
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, info = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not (info["missing_keys"] or info["mismatched_keys"]), info
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0
    return model


def plain_logprobs(model, sequence, **inputs):
    tokens = torch.tensor(sequence.tokens[None], dtype=torch.long)
    logits, at = (
        model(**{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)} | inputs, use_cache=False).logits[0],
        sequence.target_positions,
    )
    return logits.float().log_softmax(-1)[at, sequence.targets[at].astype("int64")]


def gradients_of(model, loss, found, native=None):
    """The loss, and the gradients of the canonical tensors that the engine has `found`. `native` is our spec."""
    loss.backward()
    names = build.canonical_names(model, bool(native))
    expected = {names[n]: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    if native:
        places = {name: place for name, place in state_places(native).items() if place.stored in expected}
        expected = {name: place.view(expected[place.stored]) for name, place in places.items()}
    left_out = [name for name in expected.keys() - found.keys() if not re.search(r"^vision\.|embed_positions", name)]
    assert not any(expected[name].any() for name in left_out)
    return loss.item(), {name: expected[name] for name in found}


def plain_sft(folder, examples, found):
    """The loss and gradients from transformers, on each sequence alone."""
    model = oracle(folder)
    logprobs = [plain_logprobs(model, sequence) for example in examples for sequence in example.sequences]
    return gradients_of(model, -torch.cat(logprobs).mean(), found)


def greedy(model, prompt, count, **inputs):
    """Greedy tokens, each from a plain pass over all before it."""
    tokens, inputs = list(prompt), {"attention_mask": torch.ones(1, len(prompt), dtype=torch.long)} | inputs
    for _ in range(count):
        grown = {
            name: torch.nn.functional.pad(x, (0, len(tokens) - len(prompt)), value=int(name == "attention_mask"))
            for name, x in inputs.items()
            if name.endswith("token_type_ids") or name == "attention_mask"
        }
        with torch.no_grad():
            logits = model(**inputs | grown | {"input_ids": torch.tensor([tokens])}, use_cache=False).logits
        tokens.append(logits[0, -1].argmax().item())
    return tokens[len(prompt) :]
