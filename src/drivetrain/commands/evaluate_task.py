"""Scores a model's replies to a task's prompts by rewards, and compares them with another model's."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from drivetrain.checkpoints.source import ModelSource
from drivetrain.commands.config import TaskEvaluateConfig
from drivetrain.commands.generate import decoding_compute, load_decoder, reply_progress
from drivetrain.config.model import ModelConfig
from drivetrain.console import log, plural
from drivetrain.data.dataset import load_dataset
from drivetrain.data.mock import is_mock
from drivetrain.data.prompt import Prompt
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import InputError, LateInputError
from drivetrain.parallel.mesh import Mesh
from drivetrain.results import Estimate, TaskEvaluation
from drivetrain.rollouts.generator import RolloutGenerator, in_parts
from drivetrain.rollouts.groups import RolloutBatch, RolloutGroup, describe, record, scores
from drivetrain.rollouts.task import Task
from drivetrain.seeds import derive_seed

RESAMPLES = 2000
_REPLIES_AT_ONCE, _ENVIRONMENTS_AT_ONCE = 1024, 128


def evaluate_task(config: TaskEvaluateConfig, against: str | None, mesh: Mesh) -> TaskEvaluation:
    """Scores each model in turn, on the rows that both can take. Each rank runs this."""
    if any(is_mock(source.path) for source in config.data.train) and "max_length" not in config.data.model_fields_set:
        raise InputError("mock rows fill data.max_length, so set that too")
    models = [
        config.model,
        *([ModelConfig(source=against, template_args=config.model.template_args)] if against else []),
    ]
    tasks = [
        Task(config.reward, config.online, config.data, ModelSource(each, config.seed, vision=config.vision))
        for each in models
    ]
    read = [cast(list[Prompt], list(load_dataset(config.data, task.converter, config.seed))) for task in tasks]
    common = set.intersection(*({prompt.origin for prompt in prompts} for prompts in read))
    if not common:
        raise InputError("no row suits both models")
    if left_out := len({prompt.origin for prompts in read for prompt in prompts} - common):
        log.warning(f"{plural(left_out, 'row')} left out, which only one of the models can take")
    for task in tasks:
        task.source.open()
    values, results = [], []
    for task, prompts in zip(tasks, read, strict=True):
        groups, logged = _rollouts(config, task, [prompt for prompt in prompts if prompt.origin in common], mesh)
        values.append(_by_row(config, groups))
        results.append(_result(config, groups, logged, values[-1]))
    if not against:
        return results[0]
    leads = {name: bootstrap(values[0][name] - values[1][name], config.seed) for name in values[0]}
    return replace(results[0], against=results[1], leads=leads)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that any of k replies passes, without bias, from so many of that many samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def bootstrap(values: np.ndarray, seed: int) -> Estimate:
    """The mean of the rows' values that are not NaN, with the 95% percentile interval from resampling those rows."""
    values, generator = values[~np.isnan(values)], np.random.default_rng(derive_seed(seed, "bootstrap"))
    if not len(values):
        raise LateInputError("no reward applied to any reply, or to both models' replies to one row")
    means = [generator.choice(values, len(values)).mean() for _ in range(RESAMPLES)]
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return Estimate(float(values.mean()), low, high)


def _rollouts(
    config: TaskEvaluateConfig, task: Task, prompts: list[Prompt], mesh: Mesh
) -> tuple[list[RolloutGroup], dict[str, float]]:
    """One model's scored replies, and the means of what the reward functions logged."""
    compute, samples = decoding_compute(config, task.source, mesh), config.sampling.samples
    generator = RolloutGenerator(
        task, config.sampling, prompts, mesh, compute, partial(Engine, compute=compute, mesh=mesh)
    )
    at_once = _ENVIRONMENTS_AT_ONCE if config.online.environment else _REPLIES_AT_ONCE
    engine, size = load_decoder(config, task.source, mesh), max(1, at_once // samples)
    with reply_progress(len(prompts) * samples, mesh) as on_token:

        def scored(prompts: list[Prompt], seeds: list[int]) -> RolloutBatch:
            state = SimpleNamespace(global_step=0, max_steps=0, epoch=0.0)
            return generator.finish(
                generator.with_functions(generator.sample(engine, prompts, seeds, state, on_token), state)
            )

        seeds = [derive_seed(config.seed, place) for place in range(len(prompts))]
        with explain_failures("lower sampling.batch_size, sampling.cache_gib or the number of new tokens"):
            return in_parts(scored, prompts, seeds, size)


def _by_row(config: TaskEvaluateConfig, groups: list[RolloutGroup]) -> dict[str, np.ndarray]:
    """Each row's mean reward and its pass@k, for the powers of 2 and for all its samples. An unscored row has NaN."""
    samples, rewards = config.sampling.samples, list(map(scores, groups))
    found = {"reward": [np.mean(each) if each else np.nan for each in rewards]}
    passed = [sum(reward >= config.pass_threshold for reward in each) for each in rewards]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        found[f"pass@{k}"] = [
            pass_at(k, samples, n) if each else np.nan for n, each in zip(passed, rewards, strict=True)
        ]
    return {name: np.array(values) for name, values in found.items()}


def _result(
    config: TaskEvaluateConfig, groups: list[RolloutGroup], logged: dict[str, float], values: dict[str, np.ndarray]
) -> TaskEvaluation:
    rows: list[dict[str, Any]] = []
    for group in groups:
        saved = record(group)
        rows.append({"origin": saved["row"], "row": dict(group[0].prompt.row), "completions": saved["completions"]})
    metrics = describe(groups, with_entropy=config.sampling.temperature > 0) | logged
    return TaskEvaluation(
        samples=config.sampling.samples,
        scores={name: bootstrap(each, config.seed) for name, each in values.items()},
        metrics={
            name: value for name, value in metrics.items() if name not in ("reward", "tied") and value is not None
        },
        rows=rows,
    )
