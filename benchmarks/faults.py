"""What the guards cost a step, and how productive a run is while its ranks are killed. Run it on an idle machine."""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

import workloads
from drivetrain.config.loading import load_config
from drivetrain.engine.hardware import choose_device, hardware_name
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.launch.start import launch
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.folder import RunFolder
from drivetrain.training.run import Run
from drivetrain.training.start import read_inputs


def settings(scratch: Path, batch: int = 8) -> dict:
    """The `pretrain` workload."""
    workloads.write_rows(replace(workloads.CPU["pretrain"], steps=100), text := scratch / "text.jsonl", False)
    return {
        "model.source": "preset:30m", "model.tokenizer": workloads.SMOLLM, "data.train": text, "data.max_length": 512,
        "data.cache": scratch / "cache", "train.batch_size": batch, "train.steps": 10**5, "run.dir": scratch / "run",
    }  # fmt: skip


def paired_steps(config: PretrainConfig, pairs: int, mesh: Mesh) -> tuple[list[float], list[float], float]:
    """Each batch is taken bare, and by the run. Also gives the share of a core that the watchdog's thread takes."""
    run = Run(RECIPES["pretrain"], RunFolder(config), *read_inputs(RECIPES["pretrain"], config, None), mesh)
    policy, loss, bare, marks = run.policy(), CrossEntropyLoss(), list[float](), list[float]()
    for examples in run.steps(lambda held: {}):
        marks.append(time.perf_counter())
        if len(marks) > pairs + 1:
            break
        for guarded in (False, True) if run.step % 2 else (True, False):
            if guarded:
                run.update(examples, loss)
                continue
            began, comm_stats.measured = time.perf_counter(), False
            policy.forward_backward(examples, loss)
            assert policy.step().applied
            comm_stats.measured = True
            bare.append(time.perf_counter() - began)
    whole = [end - start - apart for start, end, apart in zip(marks, marks[1:], bare, strict=False)]
    watching = {thread.native_id for thread in threading.enumerate() if "observe" in thread.name}
    watched = sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in watching)
    return bare[1:], whole[1:], watched / (marks[-1] - marks[0])


def guards(pairs: int, batch: int) -> None:
    print("| Workers | A bare step | The guards add | The watchdog's thread, and the launcher |\n" + "| --- " * 4 + "|")
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            given = {"parallel.workers": workers, "run.save_every": 0}
            config = load_config(PretrainConfig, settings(Path(scratch), batch), given)
            began, worked = time.perf_counter(), time.process_time()
            bare, whole, watching = launch(partial(paired_steps, config, pairs), config)
            launcher = (time.process_time() - worked) / (time.perf_counter() - began) * (workers > 1)
        added = [100 * (one - other) / statistics.fmean(bare) for one, other in zip(whole, bare, strict=True)]
        mean, error = statistics.fmean(added), statistics.stdev(added) / len(added) ** 0.5
        row = (
            f"{statistics.fmean(bare):.2f} s | {mean:.1f}% ± {error:.1f}% | {watching:.2%} and {launcher:.2%} of a core"
        )
        print(f"| {workers} | {row} |", flush=True)


def kills(minutes: float, every: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = settings(Path(scratch)) | {"parallel.workers": 2, "run.max_restarts": 99}
        words = [word for key, value in flags.items() for word in (f"--{key}", str(value))]
        began = time.time()
        command = [sys.executable, "-m", "drivetrain", "pretrain", *words, "--run.time_limit", str(60 * minutes)]
        killed, saved = list[float](), set[int]()
        with subprocess.Popen(command) as launcher:
            while launcher.poll() is None:
                time.sleep(0.25)
                saved |= {int(path.name.removeprefix("step-")) for path in Path(scratch).glob("run/checkpoints/step-*")}
                ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.pid)
                if time.time() > began + 60 * every * (len(killed) + 0.5) and len(ranks) == 2:
                    ranks[len(killed) % 2].kill()
                    killed.append(time.time())
        wall = time.time() - began
        assert launcher.returncode == 0, "the run has failed"
        lines = [json.loads(line) for line in Path(scratch, "run/timings.jsonl").read_text().splitlines()]

    spent = Counter[str]()
    for line in lines:
        spent.update(line["seconds"])
    ends = [began, *(line["ended"] for line in lines)]
    repeated = sum(kill - max(end for end in ends if end < kill) for kill in killed)
    lost = {
        "start-up": spent.pop("start-up", 0),
        "work that was done again": repeated,
        "restarting": spent.pop("restarts", 0) - repeated,
        "saves and copies": spent.pop("saving", 0),
        "the last save and the exit": began + wall - lines[-1]["ended"],
    }
    # A save beside a step slows it where they share cores. Steps without one show what a step should take.
    clean = [
        sum(line["seconds"].values()) - line["seconds"].get("saving", 0)
        for line in lines
        if line["step"] - 1 not in saved and not line["seconds"].keys() & {"start-up", "restarts"}
    ]
    useful = len(lines) * statistics.fmean(clean)
    lost["steps slowed by saves and restarts"] = spent.total() - useful
    print(f"{len(killed)} kills and {len(lines)} steps of {statistics.fmean(clean):.2f} s in {wall:.0f} s")
    print(f"{useful / wall:.1%} productive; lost: {', '.join(f'{s / wall:.1%} to {n}' for n, s in lost.items())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60, help="steps to time with and without the guards; 0 for none")
    parser.add_argument("--batch", type=int, default=8, help="samples in each of those steps")
    parser.add_argument("--minutes", type=float, default=30, help="of the run with kills; 0 for none")
    parser.add_argument("--every", type=float, default=5, help="minutes between kills")
    arguments = parser.parse_args()
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    print(hardware_name(choose_device("auto")), flush=True)
    if arguments.pairs:
        guards(arguments.pairs, arguments.batch)
    if arguments.minutes:
        kills(arguments.minutes, arguments.every)


if __name__ == "__main__":
    import faults  # under the name by which the ranks can import it

    faults.main()
