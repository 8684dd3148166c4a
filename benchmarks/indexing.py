"""Times the start of pretraining on large corpora, with and without a cached index. Their tokens take no disk space."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from drivetrain.config.loading import load_config
from drivetrain.data.corpus.indexed import write_index
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.start import read_inputs

LENGTH, BATCH, WEIGHTS = 2048, 100, [0.62, 0.27, 0.11]
DOCUMENTS = 10_000_000  # of each source in the largest case, with 1,000 tokens on average


def write_corpus(prefix: Path, documents: int, seed: int) -> str:
    lengths = np.random.default_rng(seed).integers(1, 2000, documents, np.int32)
    with prefix.with_suffix(".idx").open("wb") as file:
        write_index(file, np.dtype("uint16"), lengths, np.arange(documents + 1))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * int(lengths.sum(dtype=np.int64)))
    return str(prefix)


def start(settings: dict) -> None:
    """As far as the first batch, after the imports."""
    config = load_config(PretrainConfig, settings)
    read_inputs(
        RECIPES["pretrain"], load_config(PretrainConfig, settings, {"data": {"train": "mock", "weights": None}}), None
    )
    began = time.perf_counter()
    read_inputs(RECIPES["pretrain"], config, None)[1].batch(1)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak, own = (int(status[key].split()[0]) / 1024 for key in ("VmHWM", "RssAnon"))
    print(f"{time.perf_counter() - began:.2f} s; peak {peak:,.0f} MiB, of which {own:,.0f} stay and are not files")


def main() -> None:
    for scale in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            sources = [write_corpus(Path(folder, f"source-{n}"), DOCUMENTS // scale, n) for n in range(len(WEIGHTS))]
            data = {"train": sources, "weights": WEIGHTS, "max_length": LENGTH, "cache": f"{folder}/cache"}
            train = {"steps": (samples := 10**8 // scale) // BATCH, "batch_size": BATCH}
            settings = json.dumps({"model.source": "preset:5m", "data": data, "train": train})
            for state in ("building", "cached"):
                print(f"{samples:,} samples, {3 * DOCUMENTS // scale:,} documents, {state}: ", end="", flush=True)
                subprocess.run([sys.executable, __file__, settings], check=True)


if __name__ == "__main__":
    start(json.loads(sys.argv[1])) if sys.argv[1:] else main()
