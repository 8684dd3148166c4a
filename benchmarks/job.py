"""What the benchmark asks of one process, and how that process answers."""

import json
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

LEARNING_RATE = 1e-5
TEMPERATURE = 0.9
MAX_NEW_TOKENS = 128
SAMPLES = 4
ROLLOUT_TOKENS = 64
# Trans-Zero's width and depth, and as many languages as its paper. More expansions only repeat the same work.
SEARCH = {
    "search": {"preset": "original", "expansions": 2},
    "sampling.max_new_tokens": 64,
    "translation.languages": ["en", "de", "fr", "es", "it", "pt"],
}
PEER_TREES = 3


@dataclass(frozen=True)
class Job:
    workload: str
    model: str
    rows: str  # a JSONL file, used in its own order
    batch: int
    bf16: bool
    scratch: str
    micro: int | None = None  # rows per microbatch for the peer; None leaves it at its defaults
    compile: bool = False
    length: int = 0  # for `pretrain`, tokens a sample
    steps: int = 0  # for `pretrain`, with the first

    def read(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.rows).read_text("utf-8").splitlines()]


def reward(completion_ids: list[list[int]], **columns) -> list[float]:
    """It costs nothing and does not tie, so both sides train on a pair for every prompt."""
    return [float(sum(ids)) for ids in completion_ids]


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(measure: Callable[[Job], dict]) -> None:
    """Runs the job given on the command line, and leaves its figures in its scratch folder."""
    job = Job(**json.loads(sys.argv[1]))
    result = measure(job) | {"peak": peak_memory()}
    Path(job.scratch, "result.json").write_text(json.dumps(result))
