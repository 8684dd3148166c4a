"""What the benchmark asks of one process, and how that process answers."""

import json
import resource
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

LEARNING_RATE = 1e-5
TEMPERATURE = 0.9
SAMPLES = 4
GROUP = 8  # GRPO's samples
ROLLOUT_TOKENS = 64
# Trans-Zero's width and depth, and as many languages as its paper. More expansions only repeat the same work.
SEARCH = {
    "search": {"preset": "original", "expansions": 2},
    "sampling.max_new_tokens": 64,
    "translation.languages": ["en", "de", "fr", "es", "it", "pt"],
}
PEER_TREES = 3
CALCULATOR = Path(__file__).parents[1] / "examples/calculator"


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
    liger: bool = False  # for the peer
    length: int = 0  # tokens a row, where they are all cut to one length
    steps: int = 0  # with the first
    reply: int = 128  # the most tokens, for `generate` and `grpo`
    tools: bool = False  # `grpo` has the calculator, and two turns
    lora: int = 0  # the rank
    side: int = 0  # pixels along each row's picture, which both trainers take as one tile
    precision: str = "auto"
    micro_tokens: int | None = None  # in place of Drivetrain's own choice
    random: bool = False  # the model's folder has no weights
    long: bool = False  # Drivetrain takes these steps as the start of a long run, and saves nothing
    profile: bool = False

    @property
    def model_settings(self) -> dict:
        return {"source": self.model, "init": "random" if self.random else "pretrained"}

    def read(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.rows).read_text("utf-8").splitlines()]


def reward(completion_ids: list[list[int]], **columns) -> list[float]:
    """It costs nothing and does not tie, so both sides train on a pair for every prompt."""
    return [float(sum(ids)) for ids in completion_ids]


def rank_reward(completions: list, **columns) -> list[float]:
    """It does not tie even for equal replies, which a model that has learned its tool often gives."""
    return [float(place % GROUP) for place in range(len(completions))]


def calculator() -> Callable[[str], str]:
    """The example's tool."""
    return runpy.run_path(str(CALCULATOR / "calculator.py"))["calculator"]


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def step_profile(profiler, seconds: float) -> dict:
    """The share of the time in which the device was busy, and its costliest kernels. On a CPU, those are operators."""
    events = profiler.key_averages()
    if torch.cuda.is_available():
        kernels = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
        costs = [(e.self_device_time_total, e.count, e.key) for e in kernels if not e.is_user_annotation]
    else:
        costs = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    top = [
        {"name": name[:160], "calls": calls, "share": microseconds / 1e6 / seconds}
        for microseconds, calls, name in sorted(costs, reverse=True)[:40]
    ]
    return {"seconds": seconds, "busy": sum(cost[0] for cost in costs) / 1e6 / seconds, "top": top}


def serve(measure: Callable[[Job], dict]) -> None:
    """Runs the job given on the command line, and leaves its figures in its scratch folder."""
    job = Job(**json.loads(sys.argv[1]))
    result = measure(job) | {"peak": peak_memory()}
    Path(job.scratch, "result.json").write_text(json.dumps(result))
