"""What each way of saving memory costs: peak memory, speed and validation loss, for SmolLM2 on GSM8K.

Every run trains on the same batches. transformers then scores each export, so no loss here is our engine's own word.
"""

import argparse
import json
import logging
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import drivetrain
import workloads
from drivetrain.kernels.quantization import bitsandbytes

BATCH, HELD_OUT = 8, 100
FULL, LORA = {"optim.lr": 1e-4}, {"lora.rank": 16, "optim.lr": 5e-4}
NF4 = LORA | {"model.quantize": "nf4"}
RUNS = {
    "default": FULL,
    "bf16 moments": FULL | {"optim.state": "bf16"},
    "int8 moments": FULL | {"optim.state": "int8"},
    "no masters": FULL | {"optim.master_weights": False},
    "int8 moments, no masters": FULL | {"optim.state": "int8", "optim.master_weights": False},
    "LoRA": LORA,
    "QLoRA, int8": LORA | {"model.quantize": "int8"},
    "QLoRA, nf4": NF4,
    "QAT, int4": FULL | {"train.qat": "int4"},
}
PEFT, UNTRAINED = "PEFT, nf4", "untrained"
_PEAK = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"


def measured(*words: object) -> float:
    """Runs Python, and gives its peak in GiB. A small process starts it, as a child's peak counts its parent's size."""
    done = subprocess.run(
        [sys.executable, "-c", _PEAK, sys.executable, *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stdout.split()[-1]) / 2**20


def sft(settings: dict, folder: Path) -> tuple[float, float]:
    """A run's peak GiB, and the median seconds of its steps."""
    settings = settings | {"train.device": "cpu", "run.dir": str(folder), "run.save_every": 0}
    flags = [word for key, value in settings.items() for word in (f"--{key}", json.dumps(value))]
    peak = measured("-m", "drivetrain", "sft", *flags)
    shutil.rmtree(folder / "checkpoints")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return peak, statistics.median(line["seconds"] for line in lines)


def summed_loss(model, tokenizer, row: dict) -> tuple[torch.Tensor, int]:
    """The cross-entropy of a row's reply up to its end token, and the number of those tokens."""
    start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
    ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
    logits = model(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0]
    return F.cross_entropy(logits.float(), ids[start:], reduction="sum"), len(logits)


@torch.no_grad()
def validation_loss(model, rows: list[dict]) -> float:
    if isinstance(model, str | Path):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(workloads.SMOLLM)
    sums, counts = zip(*(summed_loss(model, tokenizer, row) for row in rows), strict=True)
    return float(sum(sums) / sum(counts))


def on_base(adapter: Path, quantized: bool):
    """An adapter in PEFT. In evaluation mode, bitsandbytes would leave fp32 on a CPU that has bf16."""
    from peft import PeftModel

    bitsandbytes()
    nf4 = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")} if quantized else {}
    base = AutoModelForCausalLM.from_pretrained(workloads.SMOLLM, dtype=torch.float32, device_map="cpu", **nf4)
    return PeftModel.from_pretrained(base, adapter, is_trainable=True).train()


def train_with_peft(rows: list[dict], scratch: Path):
    """The same QLoRA by PEFT, bitsandbytes and torch's AdamW, from the same initial adapter."""
    with drivetrain.load(workloads.SMOLLM, NF4, {"train.device": "cpu", "run.export_merged": False}) as client:
        model = on_base(client.save(scratch / "initial"), quantized=True)
    tokenizer, steps = AutoTokenizer.from_pretrained(workloads.SMOLLM), len(rows) // BATCH
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, NF4["optim.lr"], weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        sums, counts = zip(*(summed_loss(model, tokenizer, row) for row in rows[step * BATCH :][:BATCH]), strict=True)
        (sum(sums) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def further_losses(name: str, folder: Path, held_out: list[dict]) -> dict[str, float]:
    """What else is learned from a run's export."""
    if name == "default":
        with drivetrain.load(folder, {"train.qat": "int4", "train.device": "cpu"}) as client:
            return {"rounded to int4 afterwards": validation_loss(client.save(folder / "int4"), held_out)}
    if name != "QLoRA, nf4":
        return {}
    bases = {"its adapter in PEFT, on the nf4 base": True, "its adapter in PEFT, on the 16-bit base": False}
    losses = {label: validation_loss(on_base(folder / "adapter", nf4), held_out) for label, nf4 in bases.items()}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    again = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32, quantization_config=nf4)
    return losses | {"its merged model, quantised again": validation_loss(again.train(), held_out)}


def compare(names: list[str], steps: int, scratch: Path) -> None:
    lines = (workloads.gsm8k_folder() / "sft.jsonl").read_text().splitlines()
    (data := scratch / "train.jsonl").write_text("\n".join(lines[: steps * BATCH]))
    rows, held_out = ([json.loads(line) for line in part] for part in (lines[: steps * BATCH], lines[-HELD_OUT:]))
    common = {"model.source": workloads.SMOLLM, "data.train": str(data), "data.shuffle": False}

    def report(name: str, loss: float, gib: str = "", seconds: str = "") -> None:
        print(f"| {name} | {gib} | {seconds} | {loss:.4f} |", flush=True)

    print("| Run | Peak GiB | Seconds a step | Validation loss |\n" + "| --- " * 4 + "|")
    for name in names:
        if name in (UNTRAINED, PEFT):
            report(
                name, validation_loss(train_with_peft(rows, scratch) if name == PEFT else workloads.SMOLLM, held_out)
            )
            continue
        gib, seconds = sft(common | RUNS[name] | {"train.batch_size": BATCH}, scratch / name)
        report(name, validation_loss(scratch / name / "model", held_out), f"{gib:.2f}", f"{seconds:.2f}")
        for label, loss in further_losses(name, scratch / name, held_out).items():
            report(f"... {label}", loss)


def one_billion(scratch: Path) -> None:
    """LoRA's and QLoRA's peaks over a whole command, for Llama-3.2-1B's shape with random weights in bf16 files."""
    model = workloads.random_model("llama-3.2-1b", AutoTokenizer.from_pretrained(workloads.SMOLLM), scratch / "1b")
    settings = {"model.source": model, "data.train": str(workloads.gsm8k_folder() / "sft.jsonl"), "train.steps": 2}
    print("| Run | Peak GiB |\n| --- | --- |")
    runs = {name: RUNS[name] for name in ("QLoRA, nf4", "QLoRA, int8", "LoRA")}
    for name, own in (runs | {"LoRA, with QLoRA's microbatches": LORA | {"train.micro_tokens": 640}}).items():
        gib, _ = sft(settings | own | {"train.batch_size": BATCH}, scratch / "run")
        print(f"| {name} | {gib:.2f} |", flush=True)
        shutil.rmtree(scratch / "run")


def main() -> None:
    names = [UNTRAINED, *RUNS, PEFT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="RUN")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--1b", dest="large", action="store_true", help="measures a 1B model's memory instead")
    arguments = parser.parse_args()
    if not workloads.gsm8k_folder():
        parser.error("DRIVETRAIN_TEST_DATA must name a folder with data/gsm8k")
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.large:
            one_billion(Path(scratch))
        else:
            compare(arguments.only, arguments.steps, Path(scratch))


if __name__ == "__main__":
    main()
