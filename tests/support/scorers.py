"""Reward functions for the tests."""

import multiprocessing
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def low_ids(completion_ids, **columns):
    """It can be learned, and it hardly ever ties."""
    return [-sum(ids) / len(ids) / 100 + len(ids) * 1e-4 for ids in completion_ids]


def constant(completions, **columns):
    return [0.5] * len(completions)


def tied_in_even_steps(completion_ids, trainer_state):
    return [0] * len(completion_ids) if trainer_state.global_step % 2 else low_ids(completion_ids)


def with_helpers(completion_ids, prompts, trainer_state):
    """It ends one fork as a reward with a time limit does. In its first call it leaves another, and dies."""
    (helper := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
    if not (note := Path(prompts[0])).exists():
        note.write_text(str(helper.pid))
        time.sleep(2.5)
        os.abort()
    helper.terminate()
    helper.join()
    return low_ids(completion_ids)


def asleep(**columns):
    time.sleep(600)


def spinning(**columns):
    while True:
        sum(range(1000))


def backtracking(**columns):
    re.fullmatch("(a+)+", "a" * 80 + "b")


def delegating(prompts):
    """To a thread and a process that never end. The prompt names a file for the process's id."""
    process = subprocess.Popen(["sleep", "600"], stderr=subprocess.DEVNULL)
    Path(prompts[0]).write_text(str(process.pid))
    ThreadPoolExecutor().submit(time.sleep, 600).result()


def coarse(completion_ids, **columns):
    """It ties for some prompts, and leaves some replies unscored."""
    return [None if ids[0] % 7 == 1 else float(ids[0] % 4 == 0) - 3 for ids in completion_ids]
