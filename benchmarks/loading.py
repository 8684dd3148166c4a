"""Measures the start of a run, as far as its first batch, on data of a usual size and of ten times that."""

import argparse
import json
import logging
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.config.model import ModelConfig
from drivetrain.recipes.registry import RECIPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = {"sft": 20_000, "json": 20_000, "dpo": 20_000, "online": 20_000, "selfplay": 100_000, "pretrain": 20_000}
"""Rows, lines in each of three languages, or documents."""
WORDS = (  # noqa: SIM905
    "she he they has have sold bought each of the and a in for how many much does total half twice more than apples "
    "books dollars minutes friends week so is 2 5 12 48 + = ."
).split()


def texts(words: int, seed: int) -> Iterator[str]:
    """Their lengths vary about that many words. A tokenizer takes as long over a repeated text as over a new one."""
    rng = random.Random(seed)
    return cycle([" ".join(rng.choices(WORDS, k=rng.randint(words // 2, words * 3 // 2))) for _ in range(997)])


def write(case: str, count: int, folder: Path) -> Path:
    """Rows are as long as GSM8K's, at about 200 tokens."""
    folder.mkdir()
    if case == "selfplay":
        for seed, code in enumerate(("de", "en", "fr")):
            (folder / f"{code}.txt").write_text("\n".join(islice(texts(20, seed), count)))
        return folder
    columns = {"dpo": {"prompt": 55, "chosen": 95, "rejected": 95}, "pretrain": {"text": 200}}
    sizes = columns.get(case, {"prompt": 55, "completion": 95})
    values = zip(*(texts(words, seed) for seed, words in enumerate(sizes.values())), strict=True)
    rows = (json.dumps(dict(zip(sizes, row, strict=True))) for row in islice(values, count))
    path = folder / ("rows.json" if case == "json" else "rows.jsonl")
    path.write_text(f"[{','.join(rows)}]" if case == "json" else "\n".join(rows))
    return path


def anonymous() -> float:
    """The MiB that this process holds and that are no files, which the system could drop."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def start(recipe: str, model: str, small: str, data: str) -> None:
    """The small data goes first, so that imports and the tokenizer are not counted."""

    def read(path: str) -> object:
        settings = {"model.source": model, "data.train": path, "data.max_length": 512, "data.cache": f"{path}.cache"}
        settings |= {"reward.function": "exact_answer"} if recipe == "online" else {}
        feed = RECIPES[recipe].read(load_config(RECIPES[recipe].config, settings), source)
        feed.fingerprint()
        feed.announce(1, source.spec.context_length)
        feed.batch(1)
        return feed

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(anonymous())

    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    source = ModelSource(ModelConfig(source=model))
    read(small)
    seen, done, wall, cpu = [anonymous()], threading.Event(), time.perf_counter(), time.process_time()
    threading.Thread(target=watch, daemon=True).start()
    feed = read(data)
    wall, cpu, kept = time.perf_counter() - wall, time.process_time() - cpu, anonymous()
    done.set()
    del feed
    print(f"{wall:.1f} s ({cpu:.1f} of CPU); from {seen[0]:,.0f} MiB to {kept:,.0f}, at most {max(*seen, kept):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(USUAL), help=f"of {', '.join(USUAL)}")
    parser.add_argument("--model", default=MODEL, help="only its tokenizer and config are used")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10], help="multiples of the usual size")
    arguments = parser.parse_args()
    for case in arguments.cases:
        for count in (round(scale * USUAL[case]) for scale in arguments.scales):
            with tempfile.TemporaryDirectory() as folder:
                small, data = write(case, 64, Path(folder, "small")), write(case, count, Path(folder, "data"))
                size = sum(file.stat().st_size for file in Path(folder, "data").iterdir()) / 2**20
                print(f"{case}, {count:,} ({size:,.0f} MiB): ", end="", flush=True)
                words = ["--start", "sft" if case == "json" else case, arguments.model, small, data]
                subprocess.run([sys.executable, __file__, *words], check=True)


if __name__ == "__main__":
    start(*sys.argv[2:]) if sys.argv[1:2] == ["--start"] else main()
