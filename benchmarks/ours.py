"""One timed run of Drivetrain, with its default settings."""

import json
import logging
import time
from contextlib import suppress
from pathlib import Path

import torch

import drivetrain
from drivetrain.activity import current
from drivetrain.commands.config import GenerateConfig, TranslateConfig
from drivetrain.commands.generate import GenerateCommand
from drivetrain.commands.translate import TranslateCommand
from drivetrain.config.loading import load_config
from drivetrain.config.sections import SamplingConfig
from drivetrain.engine.hardware import choose_device
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.selfplay.translation.languages import direction
from drivetrain.recipes.selfplay.translation.prompts import TranslationRequest
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training.start import train as train_rank
from job import (
    GROUP,
    LEARNING_RATE,
    ROLLOUT_TOKENS,
    SAMPLES,
    SEARCH,
    TEMPERATURE,
    Job,
    calculator,
    peak_memory,
    rank_reward,
    reward,
    serve,
    step_profile,
)

LONG_RUN = 2000  # steps


class Timed(BaseException):
    """Ends a long run once its first steps are timed."""


def settings(model: str, rows: Path | str, batch: int, scratch: str) -> dict:
    data = {"train": rows, "shuffle": False}
    run = {"dir": Path(scratch, "run")}
    return {"model.source": model, "data": data, "train.batch_size": batch, "optim.lr": LEARNING_RATE, "run": run}


def step_times(folder: Path) -> dict:
    first, *rest = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert not any(line.get("tied") for line in rest), "a tie spared some work"
    keys = [key for key in ("seconds", "tokens", "reply_length", "tool_calls") if key in first]
    means = {key: sum(line[key] for line in rest) / len(rest) for key in keys}
    return {"first": first["seconds"], "losses": [line["loss"] for line in (first, *rest)], **means}


def train(job: Job) -> dict:
    began, recipe = time.time(), getattr(drivetrain, "online" if job.workload == "grpo" else job.workload)
    own: dict = {"model": job.model_settings, "train.precision": job.precision}
    own |= {"train.compile": True} if job.compile else {}
    own |= {"train.micro_tokens": job.micro_tokens} if job.micro_tokens else {}
    own |= {"lora.rank": job.lora} if job.lora else {}
    own |= {"data.max_length": job.length} if job.length else {}
    own |= {"vision.max_pixels": job.side**2} if job.side else {}
    if job.workload in ("online", "grpo"):
        samples, reply = (2, ROLLOUT_TOKENS) if job.workload == "online" else (GROUP, job.reply)
        sampling = {"samples": samples, "temperature": TEMPERATURE, "max_new_tokens": reply}
        own |= {"sampling": sampling, "reward.function": reward}
        own |= {"preference": {"loss": "grpo", "beta": 0}} if job.workload == "grpo" else {}
    if job.tools:
        own |= {"online": {"tools": [calculator()], "max_turns": 2}, "reward.function": rank_reward}
    if job.workload == "pretrain":
        own |= {"data.cache": Path(job.scratch, "cache"), "train.steps": job.steps}
    result, profiler = {}, Profiler()

    def stepped() -> None:
        if job.profile and current.step == job.steps:
            profiler.start()
        if current.step > job.steps:
            result.update(profiler.stop() if job.profile else {})
            raise Timed

    if job.long:
        own |= {"train.steps": LONG_RUN, "optim.warmup_steps": 0, "run.save_every": 0, "run.stop_at": job.steps + 1}
        current.stepped = stepped
    with suppress(Timed):
        recipe(settings(job.model, job.rows, job.batch, job.scratch), own)
    record = Path(job.scratch, "run", "config.json")  # it is written just before the first step
    result |= {"start": record.stat().st_mtime - began, "automatic": json.loads(record.read_text())["automatic"]}
    return result | step_times(record.parent)


class Profiler:
    def start(self) -> None:
        self.profiler = torch.profiler.profile()
        self.profiler.start()
        self.began = time.perf_counter()

    def stop(self) -> dict:
        """Call once the host has read the work's result, so that the device is done."""
        seconds = time.perf_counter() - self.began
        self.profiler.stop()
        return {"profile": step_profile(self.profiler, seconds)}


def train_on_mesh(config: SftConfig, mesh: Mesh) -> int:
    """The largest peak memory among the ranks, over loading, training, saving and exporting."""
    train_rank(RECIPES["sft"], config, None, mesh)
    return max(mesh.world.all_gather_object(peak_memory()))


def generate(job: Job) -> dict:
    began = time.perf_counter()
    sampling = {"samples": SAMPLES, "temperature": TEMPERATURE, "max_new_tokens": job.reply}
    generator = GenerateCommand(load_config(GenerateConfig, {"model": job.model_settings, "sampling": sampling}))
    engine, rows = generator.load(Mesh(choose_device("auto"))), job.read()
    start = time.perf_counter()
    requests = [generator.request(row, index) for index, row in enumerate(rows)]
    if job.long:  # kernels are built for each size of batch and cache
        generator.complete(engine, requests)
    else:
        engine.generate(requests[:1], SamplingConfig(samples=SAMPLES, max_new_tokens=2))
    first, profiler = time.perf_counter(), Profiler()
    if job.profile:
        profiler.start()
    requests = [generator.request(row, index) for index, row in enumerate(rows)]
    completions = generator.complete(engine, requests)
    tokens = sum(len(completion.tokens) for group in completions for completion in group)
    seconds = (time.perf_counter() - first) / tokens
    result = {"start": start - began, "first": first - start, "seconds": seconds, "tokens": tokens}
    return result | (profiler.stop() if job.profile else {})


def search(job: Job) -> dict:
    began = time.perf_counter()
    asks = [TranslationRequest(row["text"], direction(row["source"], row["target"])) for row in job.read()]
    config = load_config(TranslateConfig, SEARCH, {"model.source": job.model})
    translate = TranslateCommand(config, True, [ask.direction for ask in asks]).load(Mesh(choose_device("auto")))
    start = time.perf_counter()
    assert len(translate(asks).trees) == len(asks)
    return {"start": start - began, "first": 0, "seconds": (time.perf_counter() - start) / len(asks)}


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("drivetrain").setLevel(logging.INFO)
    serve(lambda job: {"generate": generate, "search": search}.get(job.workload, train)(job))
