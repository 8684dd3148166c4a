"""Times Drivetrain beside its tuned peers, each run in a process of its own. Run it on an idle machine.

These are the CPU's workloads. `gpu_check.py` has the GPU's.
"""

import argparse
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from transformers import AutoTokenizer

import floor
import workloads
from drivetrain.engine.hardware import choose_device, fast_at_bf16, hardware_name
from job import Job

# Drivetrain sets up the same allocator behaviour by itself.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


def measure(side: str, job: Job, label: str) -> dict:
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (PEER_ENVIRONMENT if side == "peer" else {})
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            Path(__file__).with_name(f"{side}.py"),
            json.dumps(asdict(job) | {"scratch": scratch}),
        ]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode and side == "peer" and "OutOfMemoryError" in process.stderr:
            print(f"  {label}: out of memory", flush=True)
            return {"seconds": math.inf}
        if process.returncode:
            sys.exit(f"{label} failed:\n{process.stderr[-3000:]}")
        result = json.loads(Path(scratch, "result.json").read_text())
    print(f"  {label}: {speed(job, result)}, {result['peak'] / 2**30:.2f} GiB", end="")
    print(f" (start-up {result['start']:.1f} s, first step {result['first']:.1f} s)", flush=True)
    return result


def measure_ours(job: Job) -> dict:
    """A shared machine's matmul rate drifts, so it is measured just before and after."""
    if job.workload == "search":  # it has no floor, as much of the gain is work that is left out
        return measure("ours", job, "Drivetrain")
    before = floor.matmul_rate(job.bf16)
    result = measure("ours", job, "Drivetrain")
    rate = (before + floor.matmul_rate(job.bf16)) / 2
    share = floor.useful_flops(job, result) / rate / result["seconds"]
    print(f"    {share:.0%} of the floor's speed, with matmuls at {rate / 1e9:,.0f} GFLOP/s", flush=True)
    return result | {"share": share}


def speed(job: Job, result: dict) -> str:
    if job.workload == "generate":
        return f"{1 / result['seconds']:,.0f} tokens/s"
    return f"{result['seconds']:.3g} s a {'tree' if job.workload == 'search' else 'step'}"


def median(results: list[dict]) -> dict:
    return sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


def compare(name: str, job: Job, workload: workloads.Workload, arguments: argparse.Namespace) -> str:
    print(f"{name}:", flush=True)
    if job.workload != "search" and (arguments.defaults or (arguments.defaults is None and not workload.prompts_only)):
        workloads.write_rows(workload, Path(job.rows), grouped=False)
        measure("peer", replace(job, compile=False), "peer, its defaults")
    workloads.write_rows(workload, Path(job.rows), grouped=True)
    micros = workload.micros if job.workload == "search" else arguments.micro or workload.micros
    trials = {micro: measure("peer", replace(job, micro=micro), f"peer, microbatch {micro}") for micro in micros}
    best = min(trials, key=lambda micro: trials[micro]["seconds"])
    peers, runs = [trials[best]], [measure_ours(job)]
    for _ in range(arguments.repeats - 1):
        peers.append(measure("peer", replace(job, micro=best), f"peer, microbatch {best}"))
        runs.append(measure_ours(job))
    peer, ours = median(peers), median(runs)
    cells = [
        f"`{name}`",
        *(f"{speed(job, result)}, {result['peak'] / 2**30:.1f} GiB" for result in (ours, peer)),
        f"{peer['seconds'] / ours['seconds']:.2f}x",
        f"{ours['peak'] / peer['peak']:.2f}",
        f"{statistics.median(run['share'] for run in runs):.0%}" if "share" in ours else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    device, table = choose_device("auto"), workloads.CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=table, default=list(table), help="the workloads to run")
    parser.add_argument("--model", default=workloads.SMOLLM, help="a hub id or folder")
    parser.add_argument("--shape", choices=workloads.SHAPES, help="random weights instead, with --model's tokenizer")
    parser.add_argument("--micro", type=int, nargs="+", help="the microbatch sizes to try for the peer")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs, of which the median counts")
    parser.add_argument("--compile", action="store_true", help="compile both trainers")
    untuned = "time the untuned peer; by default for all but online and tools, where that takes 20 minutes"
    parser.add_argument("--defaults", action=argparse.BooleanOptionalAction, help=untuned)
    arguments = parser.parse_args()
    logging.getLogger("drivetrain").setLevel(logging.ERROR)

    bf16 = fast_at_bf16(device)
    rows = "GSM8K" if workloads.gsm8k_folder() else "made-up sums (DRIVETRAIN_TEST_DATA is not set)"
    print(f"{hardware_name(device)}; {'bf16' if bf16 else 'fp32'}; rows: {rows}")
    with tempfile.TemporaryDirectory() as scratch:
        lines = []
        for name in arguments.only:
            workload, model = table[name], table[name].model or arguments.model
            if shape := arguments.shape or workload.shape:
                model = workloads.random_model(shape, AutoTokenizer.from_pretrained(model), Path(scratch, shape))
            model = workloads.tool_caller(model, Path(scratch, name)) if workload.job.get("tools") else model
            job = Job(workload.recipe or name, model, f"{scratch}/rows.jsonl", workload.batch, bf16, scratch)
            job = replace(
                job, compile=arguments.compile, length=workload.length, steps=workload.steps + 1, **workload.job
            )
            lines.append(compare(name, job, workload, arguments))
    print("\n| Workload | Drivetrain | Tuned peer | Speed | Memory | Share of floor |\n" + "| --- " * 6 + "|")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
