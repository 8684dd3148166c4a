"""Requests, and ways to decode them: through the scheduler, and with transformers."""

import numpy as np
import torch

from drivetrain.config.sections import SamplingConfig
from drivetrain.generation.request import Request
from drivetrain.generation.scheduler import Scheduler, SchedulerLimits
from drivetrain.kernels.dispatch import using
from tests.support import tiny

STOPS = list(range(0, tiny.VOCAB, 11))  # replies end at uneven lengths


def requests(count, seed=0):
    rng = np.random.default_rng(seed)
    system = rng.integers(0, tiny.VOCAB, 12).tolist()
    prompts = [system * (n % 2) + rng.integers(0, tiny.VOCAB, rng.integers(1, 30)).tolist() for n in range(count)]
    return [Request(prompt, seed) for seed, prompt in enumerate(prompts)]


def decode(engine, asked, slots=64, cache_tokens=2**20, **settings):
    limits = SchedulerLimits(slots, cache_tokens, 60)
    runner = Scheduler(
        engine._new_inference_model(), SamplingConfig(**{"max_new_tokens": 20} | settings), STOPS, limits
    )
    with using(engine.compute.kernels):
        return {(asked[r.request].seed, r.sample): r.tokens for r in runner.run(asked) if r.done}


def greedy(model, prompt, length, stops):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "max_new_tokens": length, "eos_token_id": stops, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
