"""A rank's host time and bytes read for a step of fixed size per rank, from 8 to 1,024 ranks.

One real rank runs the recipe in a fake process group, whose collectives return at once. Its model is so small that a
step is nearly all host work. Each size runs in a process of its own. It fails if either figure grows by over 1.5 times.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from drivetrain.config.loading import load_config
from drivetrain.data.corpus.indexed import write_index
from drivetrain.engine.engine import Engine
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.folder import RunFolder
from drivetrain.training.run import Run
from drivetrain.training.start import read_inputs

MOST = 1.5
VOCABULARY, LENGTH, WARM = 256, 128, 3


class Measured(Exception):
    """Ends the run before it saves."""


def write_inputs(folder: Path, rows: int) -> None:
    """A model of two narrow layers, rows of token ids, and a corpus of documents that average half a sample."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaConfig(vocab_size=VOCABULARY, **shape).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    with (folder / "sft.jsonl").open("w") as file:
        for length in rng.integers(16, LENGTH, rows):
            file.write(json.dumps({"input_ids": rng.integers(2, VOCABULARY, length).tolist()}) + "\n")
    lengths = rng.integers(1, LENGTH, 2 * rows, np.int32)
    rng.integers(2, VOCABULARY, lengths.sum(), np.uint16).tofile(folder / "pretrain.bin")
    with (folder / "pretrain.idx").open("wb") as file:
        write_index(file, np.dtype("uint16"), lengths, np.arange(len(lengths) + 1))


def measure(recipe: str, folder: Path, ranks: int, each: int, steps: int) -> dict[str, float]:
    """The means over the steps, for rank 0, which also logs. The time is that of all the process's threads."""
    torch.set_num_threads(1)
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    settings = {
        "model": {"source": folder / "model", "init": "random"},
        "data": {"train": folder / ("sft.jsonl" if recipe == "sft" else "pretrain"), "cache": folder / "cache"},
        "data.max_length": LENGTH,
        "train": {"steps": 10 * (WARM + steps), "batch_size": each * ranks, "device": "cpu", "precision": "fp32"},
        "train.compile": False,
        "parallel": {"workers": ranks, "shards": 1},
        "run": {"dir": tempfile.mkdtemp(dir=folder), "save_every": 0},
    }
    config = load_config(RECIPES[recipe].config, settings)
    inputs = read_inputs(RECIPES[recipe], config, None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def same_on_all_ranks(values: list[Any], value: Any, group: Any) -> None:
        values[:] = [value] * len(values)

    marks, process, step = list[tuple[float, int]](), psutil.Process(), Engine.step

    def marked_step(*arguments: Any) -> Any:
        marks.append((time.process_time(), process.io_counters().read_chars))
        if len(marks) > WARM + steps:
            raise Measured
        return step(*arguments)

    with (
        mock.patch.object(dist, "all_gather_object", same_on_all_ranks),
        mock.patch.object(Engine, "step", marked_step),
    ):
        mesh = Mesh.of_process_group(torch.device("cpu"), ParallelDims(workers=ranks))
        try:
            RECIPES[recipe].train(config, Run(RECIPES[recipe], RunFolder(config), *inputs, mesh))
        except Measured:
            seconds, read = np.diff(marks[WARM:], axis=0).mean(0)
            return {"ms": 1000 * seconds, "KiB": read / 1024}
    raise AssertionError("the run ended by itself")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=["pretrain", "sft"], default=["pretrain", "sft"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    parser.add_argument("--each", type=int, default=8, help="examples for each rank in a step")
    parser.add_argument("--rows", type=int, default=98_304, help="best a multiple of the largest batch")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    given, growth = parser.parse_args(), list[float]()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), given.rows)
        for recipe in given.recipes:
            first: dict[str, float] = {}
            for ranks in given.ranks:
                job = [sys.executable, __file__, "--job", json.dumps([recipe, folder, ranks, given.each, given.steps])]
                runs = [json.loads(subprocess.check_output(job)) for _ in range(given.repeats)]
                found = {unit: statistics.median(run[unit] for run in runs) for unit in runs[0]}
                first = first or found
                growth += [found[unit] / first[unit] for unit in found]
                figures = (f"{value:.1f} {unit} ({value / first[unit]:.2f}x)" for unit, value in found.items())
                print(f"{recipe}, {ranks:,} ranks: {' and '.join(figures)} a step", flush=True)
    sys.exit(max(growth) > MOST)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        name, place, *sizes = json.loads(sys.argv[2])
        print(json.dumps(measure(name, Path(place), *sizes)))
    else:
        main()
