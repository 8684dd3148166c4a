"""The figures of a device and its links, from which `plan` estimates a step."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from drivetrain.config.base import ConfigSection


class Hardware(ConfigSection):
    """A kind of device, with the figures that `plan` estimates from."""

    name: str
    device: Literal["cpu", "cuda"] = "cuda"
    memory: PositiveFloat
    """GiB on each device."""
    tflops: PositiveFloat
    """A device's dense peak in bf16, in TFLOP/s."""
    fp32_tflops: PositiveFloat
    """The same in fp32."""
    bandwidth: PositiveFloat
    """GB/s between a device and its memory."""
    link: PositiveFloat
    """GB/s that a device can send within its node."""
    network: PositiveFloat
    """GB/s that a device can send to other nodes."""
    node: PositiveInt = 8
    """Devices in a node."""
    matmul: PositiveFloat = 0.8
    """The share of the peak that a large matmul reaches."""
    attention: PositiveFloat = 0.55
    """The share that torch's attention kernel reaches."""
    host_memory: NonNegativeFloat | None = None
    """GiB of CPU memory that a device can offload activations to, if that is known."""


FIGURES = ("tflops", "fp32_tflops", "bandwidth", "link", "network", "node")
"""Those that a user can replace, beside the memory."""

_COLUMNS = ("memory", *FIGURES, "matmul", "attention")
# The makers' figures. Of two names that a device has, the earlier counts.
_GPUS = {
    "h100-pcie": (80, 756, 51, 2000, 50, 25, 8, 0.6, 0.3),
    "h100-nvl": (94, 835, 60, 3900, 50, 25, 8, 0.6, 0.3),
    "h200-nvl": (140, 835, 60, 4800, 50, 25, 8, 0.7, 0.33),
    "h100": (80, 989, 67, 3350, 450, 50, 8, 0.64, 0.33),
    "h200": (140, 989, 67, 4800, 450, 50, 8, 0.66, 0.33),
    "b200": (179, 2250, 75, 7700, 900, 50, 8, 0.62, 0.17),
    "a100": (80, 312, 19.5, 2039, 300, 25, 8, 0.77, 0.55),
    "l40s": (45, 362, 91, 864, 25, 12.5, 8, 0.65, 0.45),
    "rtx-4090": (24, 165, 82, 1008, 12, 1.25, 4, 0.9, 0.8),
}
HARDWARE = {
    name: Hardware.model_validate({"name": name, **dict(zip(_COLUMNS, figures, strict=True))})
    for name, figures in _GPUS.items()
} | {
    "cpu": Hardware(  # a worker with two recent x86 cores
        name="cpu", device="cpu", memory=8, tflops=0.4, fp32_tflops=0.17, bandwidth=25, link=1, network=1, node=64,
        matmul=0.9, attention=0.3,
    )
}  # fmt: skip


def known_gpu(name: str) -> Hardware | None:
    """By the name that its driver gives."""
    return next((HARDWARE[key] for key in _GPUS if all(word in name.lower() for word in key.split("-"))), None)
