"""Builds every Triton kernel for one compute capability, with no GPU, from the arguments that its caller gives it."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from drivetrain.kernels.cases import CASES, KernelSizes, SeededInputs
from drivetrain.kernels.dispatch import using

SHARED_MEMORY = 99 * 2**10  # bytes: the least that a program may have on any GPU since Ampere
MODELS = [
    (KernelSizes(2048, 32, 4, 128, 151_936, False, 8, True), torch.bfloat16),
    (KernelSizes(577, 9, 3, 256, 301, True, 3), torch.float32),
]


def main(capability):
    target, run, built = GPUTarget("cuda", capability, 32), JITFunction.run, set()
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def build(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
        built.add((kernel.name, kernel.metadata.shared))

    with mock.patch.object(JITFunction, "run", build):
        for sizes, dtype in MODELS:
            for name in (name for name in CASES if name.startswith("triton")):
                own = torch.bfloat16 if name == "triton" else dtype  # a GPU runs it in nothing else
                with using((name,)):
                    CASES[name](sizes, SeededInputs(torch.device("cpu"), own, own))
    for name, shared in sorted(built):
        print(name, shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
