"""One of `gpu_check.py`'s large models, which takes a step within the memory that `plan` was given for it."""

import logging
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from drivetrain.parallel.mesh import Mesh
from gpu_cases import skip

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.one_gpu import CASES

CONTEXT = 1  # GiB that CUDA takes beside torch's allocator


def fits(name: str, device: str) -> str:
    case = CASES[name]
    if not find_spec("bitsandbytes"):
        skip("bitsandbytes is not installed")
    if device == "cpu":
        case = replace(case, preset="5m", length=64)
        case.take_step(case.layout(), Mesh(torch.device("cpu")))
        return "took a step"
    total, layout = torch.cuda.mem_get_info()[1] / 2**30, case.layout()
    if layout.peak > total:
        skip(f"it is estimated to need {layout.peak:.0f} GiB")
    torch.cuda.set_per_process_memory_fraction(min(1.0, (case.memory - CONTEXT) / total))
    case.take_step(layout, Mesh(torch.device("cuda", 0)))
    peak, estimate = torch.cuda.max_memory_allocated() / 2**30, layout.peak - layout.memory["runtime"]
    assert abs(estimate / peak - 1) < 0.15, f"its tensors took {peak:.1f} GiB, and {estimate:.1f} were estimated"
    return f"{peak:.1f} GiB of tensors, {estimate:.1f} estimated; {torch.cuda.max_memory_reserved() / 2**30:.1f} held"


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    print(fits(*sys.argv[1:]))
