"""Checks Drivetrain on this machine's GPU, with no network: that it is right, how fast it is, and where its time goes.

It prints one table and writes a JSON file. One failure does not stop the rest, but makes the exit code 1.
"""

import argparse
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
sys.path.insert(0, str(SOURCE))  # it need not be installed

import torch  # noqa: E402
from rich.console import Console  # noqa: E402
from rich.table import Table  # noqa: E402
from rich.text import Text  # noqa: E402

import bounded  # noqa: E402
import drivetrain  # noqa: E402
import gpu_memory  # noqa: E402
import workloads  # noqa: E402
from bounded import Outcome  # noqa: E402
from drivetrain.engine.hardware import available_cores, hardware_name  # noqa: E402
from drivetrain.launch.local import SHARE_GPUS  # noqa: E402
from gpu_cases import CASES  # noqa: E402
from gpu_speed import Bench  # noqa: E402

FORMAT_VERSION = 1
CHECKS = ("tests", *CASES)  # these run side by side, and share one limit
LIMITS = {"checks": 570, "memory": 1800, "speed": 5400, "profile": 900}  # seconds
TESTS = ("kernels", "model", "engine", "generation")
"""The folders of tests that get a process of their own. `others` has the rest."""
SHORT = ("tests/engine", "recipes/sft", "recipes/grpo-moe", "resume/kill", "layouts/tp", "speed/sft", "profile/sft")
PACKAGES = (
    "torch", "triton", "transformers", "torchao", "bitsandbytes", "compressed-tensors", "trl", "liger-kernel", "peft",
    "flash-attn-3", "flash-attn-4",
)  # fmt: skip


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", metavar="PART[/CASE]", help="such as `layouts` or `speed/sft`; by default all"
    )
    parser.add_argument("--limit", type=float, help=f"seconds for each of: {LIMITS}")
    parser.add_argument("--no-peers", action="store_true", help="time only Drivetrain")
    parser.add_argument("--rehearse", action="store_true", help="run everything at a tiny size on the CPU")
    parser.add_argument("--short", action="store_true", help="run only a case or two of each part")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    parts = {"tests": [*TESTS, "others"], **CASES, "memory": gpu_memory.CASES}
    parts |= {"speed": workloads.GPU, "profile": workloads.GPU}
    every = [f"{part}/{name}" for part, names in parts.items() for name in names]
    if unknown := [word for word in arguments.only if word not in (*parts, *every)]:
        parser.error(f"there is no {unknown[0]}; there are {', '.join(every)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --rehearse runs it all on the CPU")
    wanted = arguments.only or parts
    chosen = [case for case in (SHORT if arguments.short else every) if case in wanted or case.split("/")[0] in wanted]
    arguments.cases = [tuple(case.split("/")) for case in chosen]
    return arguments


def write_inputs(folder: Path, timed: list[workloads.Workload]) -> None:
    small = workloads.train_tokenizer(workloads.SHAPES["tiny"]["vocab_size"], folder)
    for shape in ("tiny", "tiny-moe"):
        workloads.random_model(shape, small, folder / shape)
    for name, file in (("sft", "sft.jsonl"), ("pairs", "pairs.jsonl"), ("text", "text")):
        workloads.write_rows(workloads.Workload(file, 64, 0, (), length=128), folder / f"{name}.jsonl", False)
    large = workloads.train_tokenizer(16384, folder) if timed else None
    for shape in {workload.shape for workload in timed}:
        workloads.write_shape(shape, small if shape.startswith("tiny") else large, folder / "shapes" / shape)


def pytest_arguments(name: str, scratch: Path, rehearse: bool) -> list[str]:
    """A rehearsal runs the same tests for the CPU."""
    paths = [f"tests/{name}"] if name in TESTS else ["tests", *(f"--ignore=tests/{each}" for each in TESTS)]
    chosen = ["-k", "(cpu] or [cpu- or -cpu-) and not test_cpu.py"] if rehearse else ["-m", "gpu"]
    return ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch}", *chosen, *paths]


def checks(cases: list, inputs: Path, device: str, environment: dict, deadline: float) -> Iterator[Outcome]:
    def check(part: str, name: str) -> Outcome:
        (scratch := inputs / f"{part}-{name}").mkdir()
        if part == "tests":
            arguments = pytest_arguments(name, scratch, device == "cpu")
        else:
            arguments = [Path(__file__).with_name("gpu_cases.py"), part, name, inputs, scratch, device]
        own = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2", SHARE_GPUS: "1"}
        return bounded.run(part, name, arguments, deadline, environment | own)

    # Each process takes about a GiB of the GPU's memory, and a layout has several.
    room = torch.cuda.get_device_properties(0).total_memory // (5 * 2**30) if device == "cuda" else 64
    with ThreadPoolExecutor(max(1, min(available_cores(), room))) as pool:
        yield from (future.result() for future in as_completed([pool.submit(check, *case) for case in cases]))


def large_models(cases: list, device: str, environment: dict, deadline: float) -> Iterator[Outcome]:
    """One at a time, since each may fill the device."""
    for part, name in cases:
        if part == "memory":
            yield bounded.run(part, name, [gpu_memory.__file__, name, device], deadline, environment)


def machine(device: torch.device) -> dict:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    found = {"device": hardware_name(device), "python": platform.python_version(), "cores": available_cores()}
    found |= {"drivetrain": drivetrain.__version__} | {name: installed.get(name) for name in PACKAGES}
    if device.type == "cuda":
        found |= {
            "gpus": torch.cuda.device_count(),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=SOURCE, capture_output=True, text=True)
    return found | {"commit": commit.stdout.strip() or None, "rows": "GSM8K" if workloads.gsm8k_folder() else "made-up"}


def show(outcomes: list[Outcome], title: str) -> None:
    table = Table("Part", "Case", "Result", "Seconds", "What it found", title=Text(title))
    for each in outcomes:
        table.add_row(each.part, each.name, each.status, f"{each.seconds:.0f}", Text(each.summary[:300]))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def main() -> int:
    arguments, outcomes = parse(), []
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    device = torch.device("cpu" if arguments.rehearse else "cuda")
    path = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if arguments.rehearse else {}
    report = {"format_version": FORMAT_VERSION, "rehearsal": arguments.rehearse, "machine": machine(device)}

    def timed(part: str) -> dict[str, workloads.Workload]:
        chosen = {name: workloads.GPU[name] for its_part, name in arguments.cases if its_part == part}
        return {name: workloads.tiny(each) if arguments.rehearse else each for name, each in chosen.items()}

    def record(kind: str, run: Callable[[float], Iterator[Outcome]]) -> None:
        """The file is whole after every case, in case the machine is taken away."""
        for outcome in run(time.monotonic() + (arguments.limit or LIMITS[kind] * (3 if arguments.rehearse else 1))):
            outcomes.append(outcome)
            print(f"{outcome.part}/{outcome.name}: {outcome.status}", file=sys.stderr, flush=True)
            arguments.output.write_text(json.dumps(report | {"cases": list(map(asdict, outcomes))}, indent=1))

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        write_inputs(inputs := Path(scratch), [*timed("speed").values(), *timed("profile").values()])
        bench = partial(Bench, inputs, device, environment, peers=not arguments.no_peers)
        cases = [case for case in arguments.cases if case[0] in CHECKS]
        record("checks", partial(checks, cases, inputs, device.type, environment))
        outcomes.sort(key=lambda each: cases.index((each.part, each.name)))
        record("memory", partial(large_models, arguments.cases, device.type, environment))
        record("speed", lambda deadline: bench(deadline).speeds(timed("speed")))
        record("profile", lambda deadline: bench(deadline).profiles(timed("profile")))
    show(outcomes, report["machine"]["device"] + ", as a rehearsal whose timings mean nothing" * arguments.rehearse)
    print(f"The logs, figures and profiles are in {arguments.output}")
    return int(any(each.failed for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
