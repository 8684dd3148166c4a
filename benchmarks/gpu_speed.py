"""The timings and profiles of `gpu_check.py`. Each run has the machine to itself."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

import bounded
import floor
import workloads
from bounded import Outcome
from drivetrain.engine.hardware import fast_at_bf16, peak_flops
from job import Job


@dataclass(frozen=True)
class Bench:
    inputs: Path  # has a folder for each shape
    device: torch.device
    environment: dict[str, str]
    deadline: float
    peers: bool

    def job(self, name: str, workload: workloads.Workload) -> Job:
        workloads.write_rows(workload, rows := self.inputs / f"timed-{name}.jsonl", grouped=True)
        model, bf16 = str(self.inputs / "shapes" / workload.shape), fast_at_bf16(self.device)
        job = Job(workload.recipe or name, model, str(rows), workload.batch, bf16, "", random=True, long=True)
        return replace(job, length=workload.length, steps=workload.steps + 1, **workload.job)

    def measure(self, part: str, name: str, side: str, job: Job) -> Outcome:
        if job.precision == "fp8" and not self._has_fp8():
            return Outcome(part, name, "skipped", "FP8 needs torchao, and an Ada, Hopper or later GPU")
        with tempfile.TemporaryDirectory() as scratch:
            arguments = [Path(__file__).with_name(f"{side}.py"), json.dumps(asdict(job) | {"scratch": scratch})]
            outcome = bounded.run(part, name, arguments, self.deadline, self.environment)
            if (result := Path(scratch, "result.json")).exists():
                outcome.figures = json.loads(result.read_text())
        return outcome

    def speeds(self, chosen: dict[str, workloads.Workload]) -> Iterator[Outcome]:
        """All of Drivetrain's come first, so that a short limit costs only the peers'."""
        ours = {}
        for name, workload in chosen.items():
            outcome = self.measure("speed", name, "ours", job := self.job(name, workload))
            if outcome.status == "passed":
                ours[name] = outcome.figures
                peak = peak_flops(self.device, torch.bfloat16 if job.bf16 else torch.float32)
                outcome.figures["mfu"] = floor.useful_flops(job, outcome.figures) / outcome.figures["seconds"] / peak
                outcome.summary = f"{_speed(job, outcome.figures)} (target: {workload.target})"
            yield outcome
        for name in ours if self.peers else ():
            compare = self._against_peer if chosen[name].micros else self._against_bf16
            yield from compare(name, chosen[name], ours[name])

    def profiles(self, chosen: dict[str, workloads.Workload]) -> Iterator[Outcome]:
        for name, workload in chosen.items():
            job = replace(self.job(name, replace(workload, steps=min(workload.steps, 2))), profile=True)
            outcome = self.measure("profile", name, "ours", job)
            if outcome.status == "passed":
                profile = outcome.figures["profile"]
                top = ", ".join(f"{each['share']:.0%} {each['name'][:28]}" for each in profile["top"][:3])
                outcome.summary = f"busy for {profile['busy']:.0%} of {profile['seconds']:.3g} s: {top}"
            yield outcome

    def _against_bf16(self, name: str, workload: workloads.Workload, ours: dict) -> Iterator[Outcome]:
        job = replace(self.job(name, workload), precision="bf16")
        outcome = self.measure("speed", f"{name}, in bf16", "ours", job)
        if outcome.status == "passed":
            gap = max(abs(a / b - 1) for a, b in zip(ours["losses"], outcome.figures["losses"], strict=True))
            outcome.figures["loss_gap"] = gap
            outcome.summary = f"{_beside(job, outcome.figures, ours)}; losses within {gap:.2%}"
        yield outcome

    def _against_peer(self, name: str, workload: workloads.Workload, ours: dict) -> Iterator[Outcome]:
        """Its microbatch size is searched with Liger, and the best is then tried with `torch.compile` instead."""
        on_gpu, job = self.device.type == "cuda", self.job(name, workload)
        needed = ["trl", "datasets", "accelerate", *["peft"] * bool(job.lora), *["liger_kernel"] * on_gpu]
        if missing := [package for package in needed if not find_spec(package)]:
            yield Outcome("speed", f"{name}, peer", "skipped", f"it needs {', '.join(missing)}")
            return
        trains, trials = job.workload != "generate", []

        def trial(job: Job) -> None:
            kernels = "Liger" if job.liger else "compiled" if job.compile else "eager"
            how = f"{kernels}, microbatch {job.micro}{', no vLLM' * (job.workload == 'grpo')}"
            trials.append((self.measure("speed", f"{name}, tuned peer", "peer", job), job, how))

        def best() -> tuple[Outcome, Job, str]:
            return min(trials, key=lambda each: each[0].figures.get("seconds", float("inf")))

        for micro in workload.micros:
            trial(replace(job, micro=micro, liger=on_gpu and trains))
        if on_gpu and trains:
            trial(replace(best()[1], liger=False, compile=True))
        outcome, tuned, how = best()
        tried = {how: each.figures.get("seconds", f"{each.status}: {each.summary}") for each, _, how in trials}
        if outcome.status == "passed":
            outcome.summary = f"{_beside(job, outcome.figures, ours)} ({how})"
            if any(each.status == "timed out" for each, *_ in trials):  # or a slow trial would flatter us
                outcome.status = "timed out"
        yield replace(outcome, figures=outcome.figures | {"tried": tried}, seconds=sum(t[0].seconds for t in trials))

        if name == "sft" and outcome.status == "passed":
            same = replace(job, micro_tokens=round(ours["tokens"] / job.batch * tuned.micro))
            matched = self.measure("speed", f"{name}, at the peer's microbatch", "ours", same)
            if matched.status == "passed":
                share = matched.figures["peak"] / outcome.figures["peak"]
                matched.summary = f"{_speed(job, matched.figures)}; {share:.2f} of the peer's memory"
            yield matched
        workloads.write_rows(workload, Path(job.rows), grouped=False)
        untuned = self.measure("speed", f"{name}, peer's defaults", "peer", job)
        if untuned.status == "passed":
            untuned.summary = _beside(job, untuned.figures, ours)
        elif "OutOfMemoryError" in untuned.log:
            untuned.status, untuned.summary = "skipped", "it ran out of memory"
        yield untuned

    def _has_fp8(self) -> bool:
        recent = self.device.type == "cpu" or torch.cuda.get_device_capability(self.device) >= (8, 9)
        return recent and find_spec("torchao") is not None


def _speed(job: Job, figures: dict) -> str:
    seconds, tokens = figures["seconds"], figures.get("tokens")
    if job.workload == "generate":
        parts = [f"{seconds * tokens:.3g} s in all" if tokens else "", f"{1 / seconds:,.0f} tokens/s"]
    else:
        parts = [f"{seconds:.3g} s a step", f"{tokens / seconds:,.0f} tokens/s" if tokens else ""]
        parts += [f"{figures['mfu']:.0%} MFU"] if "mfu" in figures else []
    parts += [f"{figures['peak'] / 2**30:.1f} GiB", f"first {figures['first']:.1f} s"]
    return ", ".join(filter(None, parts))


def _beside(job: Job, theirs: dict, ours: dict) -> str:
    theirs["ratio"] = theirs["seconds"] / ours["seconds"]
    return f"{_speed(job, theirs)}; {theirs['ratio']:.2f}x the time"
