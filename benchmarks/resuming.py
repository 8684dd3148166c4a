"""Times a resumed run of 200,000 rows against one of 100, as whole commands. It fails if that takes 3 s longer."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loading import MODEL, write

MOST_SECONDS = 3
FEW = 100


def command(recipe: str, tokenizer: str, folder: Path, step: int) -> float:
    """The seconds that it takes to bring the run in the folder to that step. The model is small and random."""
    flags = {
        "model.source": "preset:5m",
        "model.init": "random",
        "model.tokenizer": tokenizer,
        "data.train": folder / "data" / "rows.jsonl",
        "data.valid": folder.parent / "valid" / "rows.jsonl",
        "data.cache": folder / "cache",
        "train.steps": 100,
        "train.batch_size": 2,
        "train.device": "cpu",
        "run.dir": folder / "run",
        "run.stop_at": step,
    }
    words = [str(word) for key, value in flags.items() for word in (f"--{key}", value)]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "drivetrain", recipe, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--recipe", choices=["sft", "dpo"], default="sft")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write(given.recipe, 2, Path(name, "valid"))
        folders = {count: Path(name, str(count)) for count in (FEW, given.rows)}
        for count, folder in folders.items():
            folder.mkdir()
            write(given.recipe, count, folder / "data")
            seconds = command(given.recipe, given.tokenizer, folder, 1)
            size = sum(path.stat().st_size for path in folder.glob("cache/*/*")) / 2**20
            print(f"{count:,} rows: the first start takes {seconds:.1f} s, and caches {size:,.1f} MiB", flush=True)
        times: dict[int, list[float]] = {count: [] for count in folders}
        for step in range(2, 2 + given.repeats):
            for count, folder in folders.items():
                times[count].append(command(given.recipe, given.tokenizer, folder, step))
    for count, each in times.items():
        print(f"{count:,} rows: resuming for one step takes {', '.join(f'{seconds:.2f}' for seconds in each)} s")
    longer = statistics.median(times[given.rows]) - statistics.median(times[FEW])
    print(f"The larger run's median is longer by {longer:.2f} s, and may be by {MOST_SECONDS} s")
    sys.exit(longer > MOST_SECONDS)


if __name__ == "__main__":
    main()
