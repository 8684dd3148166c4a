"""The models and rows that are timed."""

import importlib
import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass, field, replace
from itertools import cycle, permutations
from pathlib import Path

from job import CALCULATOR

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Timed with random weights, so no download is needed.
SHAPES = {
    "llama-30m": {
        "model_type": "llama", "hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8,
        "num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 49152,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    },
    "llama-3.2-1b": {
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 128256,
    },
    "llama-3.2-3b": {
        "model_type": "llama", "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28,
        "num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256,
    },
    "llama-3.1-8b": {
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False,
    },
    "qwen3-30b-a3b-4-layers": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True, "tie_word_embeddings": False,
    },
    "tiny": {
        "model_type": "qwen3", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 1024,
    },
    "tiny-moe": {
        "model_type": "qwen3_moe", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 1024, "num_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True,
    },
}  # fmt: skip
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Workload:
    file: str
    batch: int  # rows a step; for `generate`, prompts; for `search`, trees
    steps: int  # timed, after a first that is not
    micros: tuple[int, ...]  # the microbatch sizes among which the peer's best is found
    prompts_only: bool = False
    length: int = 0  # tokens a row, where they are all cut to one length
    shape: str | None = None  # in place of the default model
    model: str | None = None  # likewise, with its own weights
    recipe: str | None = None  # where that is not the workload's name
    job: dict = field(default_factory=dict)  # further fields of its `Job`
    target: str = ""  # on an H100


CPU = {
    "pretrain": Workload("text", 8, 3, (1, 2, 4, 8), length=512, shape="llama-30m"),
    "sft": Workload("sft.jsonl", 16, 3, (2, 4, 8)),
    "dpo": Workload("pairs.jsonl", 8, 3, (1, 2, 4)),
    "reward": Workload("pairs.jsonl", 8, 3, (1, 2, 4)),
    "kto": Workload("feedback", 8, 3, (2, 4)),
    "tools": Workload("problems", 4, 2, (4, 8, 16), prompts_only=True, recipe="grpo", job={"tools": True, "reply": 80}),
    "online": Workload("sft.jsonl", 8, 3, (4, 8), prompts_only=True),
    "generate": Workload("sft.jsonl", 16, 0, (8, 16)),
    "search": Workload("sentences", 32, 0, (1,)),
    "granite": Workload("sft.jsonl", 8, 2, (1, 2, 4), model="ibm-granite/granite-4.0-350m", recipe="sft"),
    "smolvlm": Workload(
        "sft.jsonl", 8, 2, (1, 2, 4), model="HuggingFaceTB/SmolVLM-256M-Instruct", recipe="sft", job={"side": 512}
    ),
}
_PRETRAIN = Workload("text", 16, 5, (2, 4), length=4096, recipe="pretrain")
GPU = {
    "pretrain": replace(_PRETRAIN, shape="llama-3.2-1b", target="52% MFU, 1.3x"),
    "moe": replace(_PRETRAIN, shape="qwen3-30b-a3b-4-layers", micros=(1, 2), target="35% MFU, 1.5x"),
    "fp8": replace(
        _PRETRAIN, shape="llama-3.2-3b", steps=12, micros=(), job={"precision": "fp8"}, target="1.25x, loss within 1%"
    ),
    "sft": Workload("sft.jsonl", 128, 10, (64, 128), shape="qwen3-0.6b", target="45% MFU, 2x, in no more memory"),
    "lora": Workload(
        "long",
        8,
        4,
        (1, 2),
        length=2048,
        shape="llama-3.1-8b",
        recipe="sft",
        job={"lora": 16},
        target="14,000 tokens/s",
    ),
    "dpo": Workload("pairs.jsonl", 64, 10, (16, 32), shape="qwen3-0.6b", target="2.5x"),
    "grpo": Workload("sft.jsonl", 32, 3, (32, 64), prompts_only=True, shape="qwen3-0.6b", target="3x"),
    "generate": Workload("sft.jsonl", 64, 0, (64,), shape="qwen3-0.6b", target="0.5 s"),
}


def tiny(workload: Workload) -> Workload:
    """The same workload, for a rehearsal."""
    shape = "tiny-moe" if "num_experts" in SHAPES[workload.shape] else "tiny"
    small = {"batch": 2, "steps": min(workload.steps, 2), "length": min(workload.length, 64), "shape": shape}
    return replace(workload, **small, micros=(2,) if workload.micros else (), job=workload.job | {"reply": 6})


def gsm8k_folder() -> Path | None:
    root = os.environ.get("DRIVETRAIN_TEST_DATA")
    return Path(root, "data", "gsm8k") if root else None


def write_rows(workload: Workload, path: Path, grouped: bool) -> None:
    """Grouping sorts the timed rows by length, which spares the peer nearly all of its padding."""
    count = workload.batch * (workload.steps + 1)
    if workload.file == "sentences":
        lines, grouped = _sentences(count), False
    elif workload.file == "text":  # what it says makes no difference, and each row has over 50 tokens
        turns = (_made_up_row(random.Random(row), False)["completion"] for row in range(count * workload.length // 50))
        lines, grouped = [json.dumps({"text": turn[0]["content"]}) for turn in turns], False
    elif workload.file == "long":  # each row is cut to the length, as each sum has over 8 tokens
        turns = (_made_up_row(random.Random(row), False)["completion"][0]["content"] for row in range(count))
        lines = [json.dumps({"text": " ".join([turn] * (workload.length // 32 + 1))}) for turn in turns]
    elif workload.file == "problems":
        rng = random.Random(0)
        rows = (_calculator_example().problem(rng) for _ in range(count))
        lines = [json.dumps({"prompt": [{"role": "user", "content": row["prompt"]}]}) for row in rows]
    elif workload.file == "feedback":  # one side of each pair, so that no two rows share a prompt
        write_rows(replace(workload, file="pairs.jsonl"), path, False)
        pairs = enumerate(map(json.loads, path.read_text("utf-8").strip().split("\n")))
        sides = ((row["prompt"], row["rejected" if at % 2 else "chosen"], not at % 2) for at, row in pairs)
        lines = [json.dumps(dict(zip(("prompt", "completion", "label"), each, strict=True))) for each in sides]
    elif folder := gsm8k_folder():
        lines = (folder / workload.file).read_text("utf-8").split("\n")[:count]
    else:
        lines = [json.dumps(_made_up_row(random.Random(row), workload.file == "pairs.jsonl")) for row in range(count)]
    first = workload.batch if workload.steps else 0
    length = (lambda line: len(str(json.loads(line)["prompt"]))) if workload.prompts_only else len
    lines[first:] = sorted(lines[first:], key=length) if grouped else lines[first:]
    if side := workload.job.get("side"):
        lines = [_with_picture(line, side, path.with_name(f"{index}.jpg")) for index, line in enumerate(lines)]
    path.write_text("\n".join(lines) + "\n", "utf-8")


def _calculator_example():
    sys.path.append(str(CALCULATOR))
    return importlib.import_module("problems")


def tool_caller(model: str, folder: Path) -> str:
    """The model after the calculator example's SFT, so that its episodes really have calls."""
    _calculator_example().write(folder / "data")
    flags = ["--model.source", model, "--data.train", folder / "data/calls.jsonl", "--run.dir", folder / "run"]
    subprocess.run(
        [sys.executable, "-m", "drivetrain", "sft", CALCULATOR / "sft.toml", *flags], check=True, capture_output=True
    )
    return str(folder / "run/model")


def _with_picture(line: str, side: int, path: Path) -> str:
    """The row with a picture of its own, so that no features can be reused."""
    from PIL import Image

    noise = Image.frombytes("RGB", (16, 12), random.Random(path.name).randbytes(16 * 12 * 3))
    noise.resize((side, side * 3 // 4), Image.Resampling.BICUBIC).save(path)
    return json.dumps(json.loads(line) | {"images": [str(path)]})


def write_shape(name: str, tokenizer, folder: Path) -> str:
    """A model's folder without weights."""
    from transformers import AutoConfig

    usual = {"tie_word_embeddings": True, "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 8192}
    AutoConfig.for_model(**usual | SHAPES[name]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_model(name: str, tokenizer, folder: Path) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(write_shape(name, tokenizer, folder))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def train_tokenizer(size: int, scratch: Path):
    """Byte-level BPE with single digits and a chat template, learned from the timed rows so that none is downloaded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    write_rows(Workload("sft.jsonl", 1000, 1, ()), rows := scratch / "tokenizer-rows.jsonl", False)
    turns = [row["prompt"] + row["completion"] for row in map(json.loads, rows.read_text("utf-8").strip().split("\n"))]
    tokenizer, bytes_ = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), bytes_])
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=bytes_.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((f"{turn['role']}\n{turn['content']}" for each in turns for turn in each), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=special[0], eos_token=special[2], chat_template=_CHATML
    )


def _sentences(count: int) -> list[str]:
    """Multi30k's, or without it the example's, in six directions by turns."""
    shared, ways = gsm8k_folder(), list(permutations(("deu_Latn", "eng_Latn", "fra_Latn"), 2))
    folder = shared.parent / "multi30k/valid" if shared else Path(__file__).parent.parent / "examples/phrases/parallel"
    texts = {source: (folder / f"{source}.txt").read_text("utf-8").splitlines() for source, _ in ways}
    chosen = zip(range(count), cycle(ways))
    return [
        json.dumps({"text": texts[source][at], "source": source, "target": target}) for at, (source, target) in chosen
    ]


def _made_up_row(rng: random.Random, pair: bool) -> dict:
    """Sums, at about the length of GSM8K's questions and answers."""

    def turn(role: str, lines: int) -> list[dict]:
        terms = [(rng.randrange(100), rng.randrange(100)) for _ in range(lines)]
        return [{"role": role, "content": " ".join(f"Adding {a} and {b} gives {a + b}." for a, b in terms)}]

    replies = ("chosen", "rejected") if pair else ("completion",)
    return {"prompt": turn("user", rng.randint(2, 7))} | {
        name: turn("assistant", rng.randint(4, 14)) for name in replies
    }
