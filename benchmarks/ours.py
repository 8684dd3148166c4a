"""One timed run of Drivetrain, with its default settings."""

import json
import time
from pathlib import Path

import drivetrain
from drivetrain.config.loading import load_config
from drivetrain.config.sections import GenerateConfig, Sampling
from drivetrain.recipes.generate import Generator
from job import LEARNING_RATE, MAX_NEW_TOKENS, SAMPLES, TEMPERATURE, Job, serve


def train(job: Job) -> dict:
    began = time.time()
    settings = {
        "model.source": job.model,
        "data": {"train": job.rows, "shuffle": False},
        "train": {"batch_size": job.batch, "compile": job.compile},
        "optim.lr": LEARNING_RATE,
        "run.dir": Path(job.scratch, "run"),
    }
    folder = getattr(drivetrain, job.workload)(settings).folder
    first, *rest = (json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines())
    start = (folder / "config.json").stat().st_mtime - began  # it is written just before the first step
    return {"start": start, "first": first, "seconds": sum(rest) / len(rest)}


def generate(job: Job) -> dict:
    began = time.perf_counter()
    sampling = {"samples": SAMPLES, "temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS}
    generator = Generator(load_config(GenerateConfig, {"model.source": job.model, "sampling": sampling}))
    engine, rows = generator.engine, job.read()
    start = time.perf_counter()
    list(engine.generate([generator.request(rows[0], 0)], Sampling(samples=SAMPLES, max_new_tokens=2)))
    first = time.perf_counter()
    requests = [generator.request(row, index) for index, row in enumerate(rows)]
    completions = generator.collect(requests, [reply for reply in generator.stream(requests) if reply.done])
    tokens = sum(len(completion.tokens) for group in completions for completion in group)
    seconds = (time.perf_counter() - first) / tokens
    return {"start": start - began, "first": first - start, "seconds": seconds, "tokens": tokens}


if __name__ == "__main__":
    serve(lambda job: generate(job) if job.workload == "generate" else train(job))
