"""Runs a function of the mesh on local ranks, and watches the processes of a command."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from drivetrain.config.loading import load_config
from drivetrain.launch.start import launch
from drivetrain.recipes.sft.config import SftConfig
from tests.support import tiny


def on_ranks(job, model, device="cpu", **parallel):
    """The first rank's result. The job must be importable by name."""
    settings = {"model.source": model, "data.train": "unused", "train.device": device, "parallel": parallel}
    return launch(job, load_config(SftConfig, settings))


def command(*parts):
    return [sys.executable, "-m", "drivetrain", *tiny.words(*parts)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def listening(processes):
    """The addresses that each process listens on."""
    found = {p: {c.laddr.ip for c in p.net_connections() if c.status == psutil.CONN_LISTEN} for p in alive(processes)}
    return {process: addresses for process, addresses in found.items() if addresses}


@contextmanager
def training(config, recipe="sft", before=(sys.executable,)):
    """Yields a command that has taken a step of an endless run, and all the processes below it."""
    endless, metrics = {"train.steps": 10**6, "run.save_every": 0}, config["run.dir"] / "metrics.jsonl"
    pipes = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with psutil.Popen([*before, *command(recipe, endless | config)[1:]], **pipes) as launcher:
        below = []
        try:
            wait_until(lambda: launcher.poll() is not None or (metrics.exists() and metrics.stat().st_size))
            assert launcher.poll() is None, launcher.stderr.read()
            below = launcher.children(recursive=True)
            yield launcher, below
        finally:
            for process in alive([launcher, *below]):
                process.kill()


def losses(folder):
    return [line["loss"] for line in tiny.metrics(folder) if "loss" in line]
