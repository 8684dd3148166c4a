"""What each type of device can do. One that is not named here gets the plainest of torch's operators."""

import torch


def tuned_as(device: torch.device) -> str:
    """The key for this device in a table of sizes. Every accelerator takes those that were chosen for CUDA."""
    return "cpu" if device.type == "cpu" else "cuda"


def widest_float(device: torch.device) -> torch.dtype:
    """The type for sums and token ids on a device. Apple's and Ascend's have no float64, nor do most of Intel's."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def has_fused_adamw(device: torch.device) -> bool:
    """Whether torch's fused AdamW runs there, with a divisor for the gradients and a flag that skips the update."""
    return device.type in ("cpu", "cuda", "meta")


def multiplies_groups(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `F.grouped_mm` takes this type there."""
    if device.type == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu"


def has_streams(device: torch.device) -> bool:
    """Whether it is an accelerator that can copy beside its compute, and time its work by events."""
    return device.type not in ("cpu", "meta") and hasattr(getattr(torch, device.type), "Stream")


def compiles_well(device: torch.device) -> bool:
    """Whether `torch.compile` may be chosen for it without being asked for."""
    return device.type == "cuda"


def replays_graphs(device: torch.device, with_experts: bool) -> bool:
    """Whether a step of decoding can be a CUDA graph. Experts' matmuls read a tensor's value, except on Hopper."""
    return device.type == "cuda" and (not with_experts or torch.cuda.get_device_capability(device)[0] == 9)
