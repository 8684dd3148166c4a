"""Reward functions for the tests."""

import time


def low_ids(completion_ids, **columns):
    """It can be learned, and it hardly ever ties."""
    return [-sum(ids) / len(ids) / 100 + len(ids) * 1e-4 for ids in completion_ids]


def constant(completions, **columns):
    return [0.5] * len(completions)


def tied_in_even_steps(completion_ids, trainer_state):
    return [0] * len(completion_ids) if trainer_state.global_step % 2 else low_ids(completion_ids)


def asleep(**columns):
    time.sleep(600)


def spinning(**columns):
    while True:
        sum(range(1000))
