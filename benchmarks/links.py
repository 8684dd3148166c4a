"""What sized context groups and overlapped experts save a step, on two test hosts with a slow link between them.

Each case's settings take turns on the same examples. It needs root and iproute2. Run it on an idle machine.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import Mesh

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import tiny
from tests.support.hosts import Hosts

SHAPE = {
    "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 2048, "initializer_range": 0.02,
}  # fmt: skip
CASES = {
    "context": {
        "model": {"variant": "llama"},
        "axis": "cp",
        "micro_tokens": 1024,
        "lengths": [900, *range(60, 252, 8)],
        "settings": [{"context_groups": "whole"}, {"context_groups": "auto"}, {"context_groups": "per_sample"}],
    },
    "experts": {
        "model": {"variant": "mixtral", "num_local_experts": 8, "intermediate_size": 512},
        "axis": "ep",
        "micro_tokens": 1024,
        "lengths": [256] * 16,
        "settings": [{"overlap_experts": False}, {"overlap_experts": True}],
    },
}
LINKS = ["0,0", "10,0", "5,40"]


def measure(case: dict, folder: Path, shards: int, steps: int) -> None:
    """Runs on each rank. The first writes, for each setting, its steps' seconds and its gradient's relative error."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = Mesh.of_process_group(torch.device("cpu"), ParallelDims(2, shards=shards, **{case["axis"]: 2}))
    engine = tiny.make_engine(folder, micro_tokens=case["micro_tokens"], mesh=mesh)
    ids = (
        np.random.default_rng(seed).integers(0, tiny.VOCAB, n + 1).tolist() for seed, n in enumerate(case["lengths"])
    )
    examples = [Example((TokenSequence.completing(each[:1], each[1:]),)) for each in ids]
    results, first = [{"seconds": [], "error": 0.0} for _ in case["settings"]], None
    for _ in range(1 + steps):
        for setting, result in zip(case["settings"], results, strict=True):
            engine.set_compute(replace(engine.compute, **setting))
            mesh.world.barrier()
            began = time.perf_counter()
            engine.forward_backward(examples, CrossEntropyLoss())
            gradients = engine.model.reduce_gradients()
            mesh.world.barrier()
            result["seconds"].append(time.perf_counter() - began)
            first = first or gradients
            difference = {name: gradient - first[name] for name, gradient in gradients.items()}
            result["error"] = (engine.model.norm(difference) / engine.model.norm(first)).item()
    if mesh.is_rank0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--links", nargs="+", default=LINKS, help="one-way delay in ms, and MB/s or 0 for no limit")
    parser.add_argument("--shards", type=int, choices=[1, 2], default=1, help="2 is FSDP")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        measure(CASES[arguments.cases[0]], arguments.rank_of, arguments.shards, arguments.steps)
        return

    print(
        "| Link | Setting | Median step | Mean saving ± s.e. | Speed | Gradient's difference |\n" + "| --- " * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch, Hosts(Path(scratch, "hosts"), count=2) as hosts:
        for name in arguments.cases:
            folder = tiny.make_model(Path(scratch, name), **SHAPE | CASES[name]["model"])
            words = [__file__, "--rank-of", folder, "--cases", name, "--shards", arguments.shards]
            for delay, rate in (map(float, link.split(",")) for link in arguments.links):
                hosts.slow(delay / 1000, rate * 1e6)
                for command in hosts.torchrun([*words, "--steps", arguments.steps], GLOO_SOCKET_IFNAME="eth0"):
                    code, output = command.wait(1800)
                    assert code == 0, output
                results = json.loads((folder / "results.json").read_text())
                link = f"{delay:g} ms" + (f", {rate:g} MB/s" if rate else "")
                report(link, CASES[name]["settings"], results)


def report(link: str, settings: list[dict], results: list[dict]) -> None:
    """Prints a row for each setting, without its first step. A saving is over the first setting's step of that turn."""
    baselines = results[0]["seconds"][1:]
    for setting, result in zip(settings, results, strict=True):
        ((key, value),), seconds = setting.items(), result["seconds"][1:]
        median = statistics.median(seconds)
        saved = [baseline - own for baseline, own in zip(baselines, seconds, strict=True)]
        saving = f"{statistics.fmean(saved):.2f} ± {statistics.stdev(saved) / len(saved) ** 0.5:.2f} s"
        cells = [link, f"`{key} = {json.dumps(value)}`", f"{median:.2f} s", saving]
        cells += [f"{statistics.median(baselines) / median:.2f}x", f"{result['error']:.0e}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
