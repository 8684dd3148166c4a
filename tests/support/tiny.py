"""Tiny tokenizers, models and data, and the plain transformers computations that tests compare with."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drivetrain.checkpoints.hf import FolderWeights
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig, PretrainModelConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.data.example import NO_TARGET, Example, TokenSequence
from drivetrain.data.packing import pack
from drivetrain.engine import kernel_selection
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, choose_device
from drivetrain.engine.schedule import LrSchedule
from drivetrain.kernels.attention import TIMED
from drivetrain.kernels.gpu.graphs import Graphs
from drivetrain.model.attention import PackedAttention
from drivetrain.model.backbone import ModelInputs
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.families import FAMILIES as DECODER_FAMILIES
from drivetrain.model.implementation import read_spec
from drivetrain.model.layer_specs import AttentionSpec, LayerSpec, MlpSpec
from drivetrain.model.places import places_of
from drivetrain.model.recurrence import PackedRecurrence
from drivetrain.model.spec import ModelSpec

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 400
WORDS = "the a red blue green cat dog bird runs sleeps sings over under hill river stone is what why yes no".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)

_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 7}
VARIANTS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "pad_token_id": 2},
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3-rope": {"model_type": "llama", "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "linear-rope": {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", **_SLIDING, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9},
    "mixtral-unaligned": {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 21},
    "qwen2-moe": {"model_type": "qwen2_moe", **_MOE, **_SLIDING, "shared_expert_intermediate_size": 24},
    "qwen2-moe-mixed": {"model_type": "qwen2_moe", **_MOE, "mlp_only_layers": [1], "qkv_bias": False}
    | {"shared_expert_intermediate_size": 24},
    "qwen3-moe": {"model_type": "qwen3_moe", **_MOE, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3-moe-sparse": {"model_type": "qwen3_moe", **_MOE, "num_experts": 24, "num_hidden_layers": 2},
}
LLAMA_LIKE = list(VARIANTS)
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12,
}  # fmt: skip
_SIGMOID = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "first_k_dense_replace": 1,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5,
}  # fmt: skip
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS |= {
    "qwen3.5": {"model_type": "qwen3_5_text", **_DELTA, "tie_word_embeddings": True},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text", **_DELTA, **_MOE, "shared_expert_intermediate_size": 24},
    "deepseek": {"model_type": "deepseek_v3", **_SIGMOID, **_LATENT, "q_lora_rank": 20}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek-plain-queries": {"model_type": "deepseek_v3", **_SIGMOID, **_LATENT, "q_lora_rank": None}
    | {"rope_interleave": False, "attention_bias": True, "v_head_dim": 16, "n_group": 1, "topk_group": 1},
    "glm": {"model_type": "glm4_moe", **_SIGMOID, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    | {"head_dim": 16, "sliding_window": 7, "swiglu_limit": 0.7, "rope_parameters": _YARN | {"truncate": False}},
    "gpt2": {"model_type": "gpt2", "n_inner": 48},
    "gpt2-exact": {"model_type": "gpt2", "activation_function": "gelu", "tie_word_embeddings": False},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None, **_SLIDING},
}
FAMILIES = ["qwen3.5", "qwen3.5-moe", "deepseek", "glm", "gpt-oss", "gpt2", "smollm3"]
"""A variant of each family that is not among the `LLAMA_LIKE`."""


def sentence(rng, low=1, high=8):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def make_tokenizer(template=TEMPLATE, specials=("<|im_start|>", "<|im_end|>"), sentencepiece=False):
    """Byte-level like Qwen's, or like Llama 2's, with a start token and a space before the first word."""
    backend, rng = Tokenizer(models.BPE()), random.Random(0)
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = list(dict.fromkeys(["<|endoftext|>", *specials, *["<s>"] * sentencepiece]))
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([sentence(rng) + "\n\n" for _ in range(200)], trainer)
    if sentencepiece:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", specials.index("<s>"))]
        )
    start = {"bos_token": "<s>"} if sentencepiece else {}
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template, **start)


def make_model(folder, variant="llama", seed=0, tokenizer=None, **changes):
    """Norms and biases are random too, so that mixing them up shows. States decay slowly, so that a leak does."""
    settings = {
        "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
        "initializer_range": 0.1, "bos_token_id": None, "eos_token_id": [0, 2],
    }  # fmt: skip
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**json.loads(json.dumps(settings | VARIANTS[variant] | changes)))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1 or name.endswith("bias"))
            if name.endswith("A_log"):
                parameter.uniform_(-6, -3)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return Path(folder)


def ungated_moe(folder, seed=0, **changes):
    """Its shared expert has no gate, which transformers sees as a gate of zeros."""
    tensors = load_file(make_model(folder, "qwen2-moe", seed, **changes) / "model.safetensors")
    tensors = {name: value * (not name.endswith("shared_expert_gate.weight")) for name, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", shared_expert_gated=False)
    return folder


def stopping_often(folder, every=11):
    """Replies then end at very uneven lengths."""
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, VOCAB, every)))
    return folder


def oracle(folder, **settings):
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"} | settings
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(info.values()), info
    return model


def make_engine(
    folder,
    device="cpu",
    micro_tokens=4096,
    precision="fp32",
    optim=None,
    mesh=None,
    model=None,
    frozen=False,
    lora=None,
    vision=None,
    **tuning,
):
    source = ModelSource(ModelConfig(source=str(folder), **model or {}), vision=VisionConfig(**vision or {}))
    compute = ComputeSettings(choose_device(device), precision, micro_tokens, **tuning)
    engine = Engine(
        source,
        compute,
        None if frozen else LrSchedule(optim or OptimConfig(lr=1e-2), 10),
        mesh=mesh,
        lora=lora and LoraConfig(**lora),
    )
    return traced(engine)


def traced(engine):
    """On a CPU it compiles without Inductor, which traces the same graphs, and is far quicker."""
    if engine.compiler and engine.compute.device.type == "cpu":
        engine.compiler.backend = "aot_eager"
    return engine


def llama_spec(vocab_size, hidden_size, inner, heads, layers, moe=None):
    """A spec without a config. `heads` has the sizes of attention, and `moe` the experts by layer."""
    mlps = [(moe or {}).get(index, MlpSpec(inner)) for index in range(layers)]
    layers = tuple(LayerSpec(AttentionSpec(*heads), mlp) for mlp in mlps)
    return ModelSpec(vocab_size, hidden_size, layers, {}, 4096, 0.02, False)


def fell_back(engine):
    """Whether a kernel or a compiled graph failed its check. The results would then be right, and prove nothing."""
    compute, compiler = engine.compute, engine.compiler
    wanted = set(
        kernel_selection.available_kernels(kernel_selection.sizes_of(engine.source.spec), compute.device, compute.dtype)
    ) - set(TIMED)
    return Graphs.failed or not wanted <= set(compute.kernels) or bool(compiler and any(compiler._faults.values()))


def words(*parts):
    """A command line, in which a mapping stands for its flags."""
    flat = []
    for part in parts:
        flat += [w for key, value in part.items() for w in (f"--{key}", value)] if isinstance(part, dict) else [part]
    return [str(word).lower() if isinstance(word, bool) else str(word) for word in flat]


def edit_json(path, **changes):
    """A change to `...` removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def chat_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": f"{index} {sentence(rng)}", "completion": sentence(rng, 1, 12)} for index in range(count)]


def pair_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, 3), "chosen": "yes " + sentence(rng), "rejected": "no " + sentence(rng, 1, 14)}
        for _ in range(count)
    ]


def random_examples(count, seed=0, replies=1):
    """Uneven, with a system prompt that some share, and with gaps among the targets."""
    rng = np.random.default_rng(seed)

    def ids(low, high):
        return rng.integers(0, VOCAB, rng.integers(low, high)).tolist()

    system, examples = ids(10, 14), []
    for index in range(count):
        prompt, sequences = system * (index % 3 > 0) + ids(1, 20), []
        for reply in range(replies):
            sequence = TokenSequence.completing([*prompt, 2], ids(1, 25))
            sequence.targets[sequence.target_positions[1:][rng.random(len(sequence.target_positions) - 1) < 0.2]] = (
                NO_TARGET
            )
            sequences.append(TokenSequence(sequence.tokens, sequence.targets, reply))
        examples.append(Example(tuple(sequences)))
    return examples


def plain_logprobs(model, sequence):
    """The targets' log-probabilities, from a transformers model that sees this sequence alone."""
    logits = model(torch.tensor(sequence.tokens[None], dtype=torch.long, device=model.device)).logits[0]
    at = sequence.target_positions
    return logits.float().log_softmax(-1)[at, sequence.targets[at].astype(np.int64)]


@torch.no_grad()
def logits(engine, tokens):
    batch = pack([Example((TokenSequence.completing(tokens[:1], [*tokens[1:], 0]),))], engine.mesh.device)
    attend = PackedAttention(batch.layout, engine.model.spec, engine.mesh.device)
    spec, model = engine.model.spec, engine.model.stages[0]
    recur = PackedRecurrence(batch.layout, spec, engine.mesh.device) if spec.deltanet else None
    return model.lm_head.logits(model(ModelInputs(batch.tokens, batch.positions, attend, recur=recur)).hidden).cpu()


def gradients(engine):
    return dict(engine.model.gather_to_rank0(engine.model.reduce_gradients()))


def oracle_gradients(model):
    """By canonical name. transformers holds its experts stacked and fused."""
    found = {}
    if model.config.model_type not in {VARIANTS[variant]["model_type"] for variant in LLAMA_LIKE}:
        return _in_places(model)
    for name, parameter in model.named_parameters():
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        stack, _, kind = name.rpartition(".")
        if not stack.endswith(".experts"):
            found[name] = grad.cpu()
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(grad.cpu()):
            found |= {f"{stack}.{expert}.{p}.weight": m for p, m in zip(parts, matrix.chunk(len(parts)), strict=True)}
    return found


def _in_places(model):
    """Those of a family that fuses or transposes its matrices. Equal logits show that these places are right."""
    spec = read_spec(model.config.to_diff_dict())
    grads = {name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu() for name, p in model.named_parameters()}
    places = places_of(canonical_shapes(spec), DECODER_FAMILIES[spec.family], stacked=True)
    found = {name: place.view(grads[place.stored]) for name, place in places.items() if place.stored in grads}
    assert sum(map(torch.numel, found.values())) == sum(map(torch.numel, grads.values()))
    return found


def stored_weights(folder):
    source = ModelSource(PretrainModelConfig(source=str(folder)))
    weights = FolderWeights(source.folder, source.family, source.spec)
    return {name: weights.read(name) for name in weights.places}


def assert_gradients_match(found, expected, tolerance=1e-5):
    """Each tensor's error is relative to its norm. An error below 1e-7 of the global norm always passes."""
    assert found.keys() == expected.keys()
    total = torch.stack([grad.double().norm() for grad in expected.values()]).norm()
    assert total > 0
    for name, grad in expected.items():
        error, norm = (found[name].double() - grad).norm(), grad.double().norm()
        assert error <= max(tolerance * norm, 1e-7 * total), f"{name}: {error / norm:.2e}"


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def metrics(folder, file="metrics.jsonl"):
    return [json.loads(line) for line in (Path(folder) / file).read_text().splitlines()]


def untimed(folder):
    return [{key: value for key, value in line.items() if not key.endswith("seconds")} for line in metrics(folder)]
