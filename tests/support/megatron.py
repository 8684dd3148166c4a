"""Writes a Hugging Face model as Megatron would have saved it, with torch's own pickled classes."""

import argparse
import json
import pickle
import re
from dataclasses import dataclass
from itertools import product

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

PADDING = 16
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": "mlp"}


@dataclass(frozen=True)
class Layout:
    legacy: bool = False
    tp: int = 1
    stages: tuple[int, ...] = ()  # the layers of each, in the model's order
    pp: int = 1
    ep: int = 1
    stacked: bool = True
    engine: bool = True  # with Transformer Engine's names


def arguments(folder, **changes):
    c = json.loads((folder / "config.json").read_text())
    rope, family = c["rope_parameters"], c["model_type"]
    experts = c.get("num_local_experts") or c.get("num_experts")
    kinds = c.get("layer_types")
    return {
        "num_layers": c["num_hidden_layers"], "hidden_size": c["hidden_size"], "swiglu": True,
        "ffn_hidden_size": c["intermediate_size"], "num_attention_heads": c["num_attention_heads"],
        "group_query_attention": True, "num_query_groups": c["num_key_value_heads"], "kv_channels": c.get("head_dim"),
        "max_position_embeddings": c["max_position_embeddings"], "normalization": "RMSNorm",
        "norm_epsilon": c["rms_norm_eps"], "untie_embeddings_and_output_weights": not c["tie_word_embeddings"],
        "add_bias_linear": c.get("mlp_bias", False), "add_qkv_bias": c.get("qkv_bias", family == "qwen2"),
        "qk_layernorm": family.startswith("qwen3"), "add_position_embedding": True,
        "position_embedding_type": "yarn" if rope["rope_type"] == "yarn" else "rope", "rotary_base": rope["rope_theta"],
        "rotary_scaling_factor": rope.get("factor"), "use_rope_scaling": rope["rope_type"] == "llama3",
        "yarn_original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "rotary_seq_len_interpolation_factor": rope["factor"] if rope["rope_type"] == "linear" else None,
        "window_size": (c["sliding_window"] - 1, 0) if c.get("sliding_window") else None,
        "window_attn_skip_freq": kinds and [int(kind == "sliding_attention") for kind in kinds],
        "num_experts": experts, "moe_router_topk": c.get("num_experts_per_tok", 2),
        "moe_ffn_hidden_size": c.get("moe_intermediate_size"), "moe_router_pre_softmax": not c.get("norm_topk_prob", 1),
        "moe_shared_expert_intermediate_size": c.get("shared_expert_intermediate_size"),
        "tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder), "params_dtype": torch.float32,
    } | changes  # fmt: skip


def fused(folder, args):
    """Whole tensors, named as on one rank without Transformer Engine."""
    stored = load_file(folder / "model.safetensors")
    hf = {".".join(_MIXTRAL.get(word, word) for word in name.split(".")): value for name, value in stored.items()}
    groups, size = args["num_query_groups"], args["kv_channels"] or args["hidden_size"] // args["num_attention_heads"]
    for name, value in hf.items():
        if args.get("rotary_interleaved") and re.search(r"\.[qk]_(proj|norm)", name):
            order = [
                head + half + at
                for head in range(0, len(value), size)
                for at in range(size // 2)
                for half in (0, size // 2)
            ]
            hf[name] = value = value[order]
        if args.get("apply_layernorm_1p") and "norm" in name:
            hf[name] = value - 1

    tensors, torch_generator = {}, torch.Generator().manual_seed(0)
    for name, value in hf.items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            name = "output_layer.weight" if name.startswith("lm") else "embedding.word_embeddings.weight"
            value = torch.cat([value, torch.randn(PADDING, value.shape[1], generator=torch_generator)])
        elif ".q_proj." in name:
            parts = [hf[name.replace("q_proj", f"{part}_proj")].chunk(groups) for part in "qkv"]
            value = torch.cat([each for group in zip(*parts, strict=True) for each in group])
        elif ".gate_proj." in name:
            value = torch.cat([value, hf[name.replace("gate_proj", "up_proj")]])
        elif re.search(r"\.(k|v|up)_proj", name):
            continue
        for old, new in {
            "model.norm": "decoder.final_layernorm", "model.": "decoder.", "self_attn": "self_attention",
            "q_proj": "linear_qkv", "o_proj": "linear_proj", "_norm": "_layernorm", "post_attention": "pre_mlp",
            "gate_proj": "linear_fc1", "down_proj": "linear_fc2", "mlp.gate.": "mlp.router.",
            "shared_expert.": "shared_experts.", "shared_expert_gate.": "shared_experts.gate_",
            "mlp.experts.": "mlp.experts.local_experts.",
        }.items():  # fmt: skip
            name = name.replace(old, new)
        tensors[name] = value
    return tensors


def save(root, tensors, args, layout=None, iteration=10):
    layout, folder = layout or Layout(), root / f"iter_{iteration:07}"
    folder.mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text(str(iteration))
    sizes = {"tensor_model_parallel_size": layout.tp, "pipeline_model_parallel_size": layout.pp}
    common = {"args": argparse.Namespace(**args, **sizes, expert_model_parallel_size=layout.ep), "iteration": iteration}
    if layout.engine:
        tensors = {_engine_name(name, tensors): value for name, value in tensors.items()}
    (_save_legacy if layout.legacy else _save_distributed)(folder, tensors, common, layout)
    return root


def checkpoint(root, model, layout=None, **changes):
    args = arguments(model, **changes)
    return save(root, fused(model, args), args, layout)


def _engine_name(name, tensors):
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    is_dense = name.replace("pre_mlp_layernorm", "mlp.linear_fc1") in tensors
    return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_") if is_dense else name


def _shares(name, value, tp):
    """For each tensor rank, its pieces with their offsets."""
    if re.search(r"linear_fc1\.(weight|bias)", name):
        rows = len(value) // (2 * tp)
        starts = [[rank * rows, (tp + rank) * rows] for rank in range(tp)]
        return [[((at, 0)[: value.ndim], value[at : at + rows]) for at in pair] for pair in starts]
    if re.search(r"(linear_proj|linear_fc2)\.weight", name):
        return [[((0, rank * part.shape[1]), part)] for rank, part in enumerate(value.chunk(tp, 1))]
    if re.search(r"linear_qkv\.(weight|bias)|word_embeddings|output_layer", name):
        return [[((rank * len(part), 0)[: value.ndim], part)] for rank, part in enumerate(value.chunk(tp))]
    return [[((0,) * value.ndim, value)]] * tp


def _save_distributed(folder, tensors, common, layout):
    torch.save(common, folder / "common.pt")
    entries, places, args = {}, {}, common["args"]
    for name, value in (
        tensors | {"optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(4, 4)}
    ).items():
        key, front, counts = name, [], []
        for pattern, joined, count in (
            (r"(?<=^decoder\.layers\.)(\d+)\." if layout.stacked else "$^", "", args.num_layers),
            (r"local_experts\.(\d+)\.", "experts.", args.num_experts),
        ):
            if match := re.search(pattern, key):
                key, front, counts = key.replace(match[0], joined, 1), [*front, int(match[1])], [*counts, count]
        kind = dcp.TensorProperties(value.dtype)
        entry = entries.setdefault(key, dcp.TensorStorageMetadata(kind, torch.Size([*counts, *value.shape]), []))
        for rank, share in enumerate(_shares(name, value, layout.tp)):
            for offsets, part in share:
                offsets, part = torch.Size([*front, *offsets]), part[(None,) * len(front)]
                if (index := dcp.MetadataIndex(key, offsets)) not in places:
                    file = f"__{'optimizer' if key.startswith('optimizer') else rank}_0.distcp"
                    places[index] = append(folder / file, part if rank % 2 else part.clone())  # some are views
                    entry.chunks.append(dcp.ChunkStorageMetadata(offsets, part.shape))
    entries["decoder.layers.mlp.linear_fc1._extra_state/shard_0_1"] = dcp.BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))


def append(path, content):
    with path.open("ab") as file:
        start = file.tell()
        torch.save(content, file)
        return _StorageInfo(path.name, start, file.tell() - start)


def _save_legacy(folder, tensors, common, layout):
    args = common["args"]
    stages, local = layout.stages or (args.num_layers,), (args.num_experts or 0) // layout.ep
    if not args.untie_embeddings_and_output_weights and len(stages) > 1:
        tensors = tensors | {"output_layer.weight": tensors["embedding.word_embeddings.weight"]}

    def model(stage, tensor_rank, expert_rank):
        first, own = sum(stages[:stage]), {"output_layer._extra_state": None}
        for name, value in tensors.items():
            share = torch.cat([part for _, part in _shares(name, value, layout.tp)[tensor_rank]])
            if match := re.search(r"layers\.(\d+)", name):
                if not 0 <= (layer := int(match[1]) - first) < stages[stage]:
                    continue
                name = name.replace(match[0], f"layers.{layer}")
            elif stage != (0 if name.startswith("embedding") else len(stages) - 1):
                continue
            if match := re.search(r"local_experts\.(\d+)\.(.*)", name):
                if not 0 <= (expert := int(match[1]) - expert_rank * local) < local:
                    continue
                name = name.replace(
                    match[0], f"{match[2]}{expert}" if layout.engine else f"local_experts.{expert}.{match[2]}"
                )
            own[name] = share
        return own

    for tensor, pipeline, expert in product(range(layout.tp), range(layout.pp), range(layout.ep)):
        models = [model(stage, tensor, expert) for stage in range(pipeline, len(stages), layout.pp)]
        named = {f"model{index if len(models) > 1 else ''}": each for index, each in enumerate(models)}
        rank = f"mp_rank_{tensor:02}" + f"_{pipeline:03}" * (layout.pp > 1) + f"_{expert:03}" * (layout.ep > 1)
        (folder / rank).mkdir()
        torch.save(common | named, folder / rank / "model_optim_rng.pt")
