"""One timed run of Drivetrain, with its default settings."""

import json
import time
from pathlib import Path

import drivetrain
from drivetrain.config.commands import GenerateConfig, SftConfig, TranslateConfig
from drivetrain.config.loading import load_config
from drivetrain.config.sections import Sampling
from drivetrain.engine.hardware import choose_device
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.generate import Generator
from drivetrain.recipes.start import train as train_rank
from drivetrain.recipes.translate import Interpreter
from drivetrain.translation.languages import direction
from drivetrain.translation.prompts import Ask
from job import (
    LEARNING_RATE,
    MAX_NEW_TOKENS,
    ROLLOUT_TOKENS,
    SAMPLES,
    SEARCH,
    TEMPERATURE,
    Job,
    peak_memory,
    reward,
    serve,
)


def settings(model: str, rows: Path | str, batch: int, scratch: str) -> dict:
    data = {"train": rows, "shuffle": False}
    run = {"dir": Path(scratch, "run")}
    return {"model.source": model, "data": data, "train.batch_size": batch, "optim.lr": LEARNING_RATE, "run": run}


def step_times(folder: Path) -> dict:
    first, *rest = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert not any(line.get("tied") for line in rest), "a tie spared some work"
    means = {key: sum(line[key] for line in rest) / len(rest) for key in ("seconds", "reply_length") if key in first}
    return {"first": first["seconds"], **means}


def train(job: Job) -> dict:
    began, recipe = time.time(), getattr(drivetrain, job.workload)
    own: dict = {"train.compile": job.compile}
    if job.workload == "online":
        sampling = {"samples": 2, "temperature": TEMPERATURE, "max_new_tokens": ROLLOUT_TOKENS}
        own |= {"sampling": sampling, "reward.function": reward}
    if job.workload == "pretrain":
        own |= {"data": {"max_length": job.length, "cache": Path(job.scratch, "cache")}, "train.steps": job.steps}
    folder = recipe(settings(job.model, job.rows, job.batch, job.scratch), own).folder
    start = (folder / "config.json").stat().st_mtime - began  # it is written just before the first step
    return {"start": start, **step_times(folder)}


def train_on_mesh(config: SftConfig, mesh: Mesh) -> int:
    """The largest peak memory among the ranks, over loading, training, saving and exporting."""
    train_rank(config, mesh)
    return max(mesh.world.collect(peak_memory()))


def generate(job: Job) -> dict:
    began = time.perf_counter()
    sampling = {"samples": SAMPLES, "temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS}
    generator = Generator(load_config(GenerateConfig, {"model.source": job.model, "sampling": sampling}))
    engine, rows = generator.load(Mesh(choose_device("auto"))), job.read()
    start = time.perf_counter()
    engine.generate([generator.request(rows[0], 0)], Sampling(samples=SAMPLES, max_new_tokens=2))
    first = time.perf_counter()
    requests = [generator.request(row, index) for index, row in enumerate(rows)]
    completions = generator.complete(engine, requests)
    tokens = sum(len(completion.tokens) for group in completions for completion in group)
    seconds = (time.perf_counter() - first) / tokens
    return {"start": start - began, "first": first - start, "seconds": seconds, "tokens": tokens}


def search(job: Job) -> dict:
    began = time.perf_counter()
    asks = [Ask(row["text"], direction(row["source"], row["target"])) for row in job.read()]
    config = load_config(TranslateConfig, SEARCH, {"model.source": job.model})
    translate = Interpreter(config, True, [ask.direction for ask in asks]).load(Mesh(choose_device("auto")))
    start = time.perf_counter()
    assert len(translate(asks).trees) == len(asks)
    return {"start": start - began, "first": 0, "seconds": (time.perf_counter() - start) / len(asks)}


if __name__ == "__main__":
    serve(lambda job: {"generate": generate, "search": search}.get(job.workload, train)(job))
