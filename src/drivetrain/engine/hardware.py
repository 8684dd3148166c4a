"""What this machine is fast at, and the settings that follow from it."""

import importlib.util
import os
import platform
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

from drivetrain.activity import current
from drivetrain.config.hardware import known_gpu
from drivetrain.console import log, plural
from drivetrain.errors import InputError, RunError, first_line
from drivetrain.kernels.cpu.library import available
from drivetrain.kernels.devices import has_streams
from drivetrain.model.moe import has_grouped_matmul
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.mesh import Mesh

FLIGHT_RECORDERS = "_dump_fr_trace", "_dump_nccl_trace", "_dump_xccl_trace"
"""The functions of torch's that give each back end's record of collectives."""
RAY_RESOURCES = {"cuda": "GPU", "xpu": "GPU", "npu": "NPU"}
"""Ray's name for each type of device, with the likeliest first."""

_VISIBLE_DEVICES = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
_CGROUPS = "/sys/fs/cgroup"
_SMALL_STATE = 2**27  # bytes
_ATTENTION = {  # in the order in which they take a batch
    "cudnn": "cuDNN attention",
    "fa4": "FlashAttention 4",
    "fa3": "FlashAttention 3",
    "triton": "Triton attention",
    "flash": "torch's flash attention",
}


@dataclass(frozen=True)
class ComputeSettings:
    """How a step is computed. It changes the result only by rounding."""

    device: torch.device
    precision: str
    micro_tokens: int
    recompute: bool = False
    compile: bool = False
    offload: bool = False
    kernels: tuple[str, ...] | None = None
    """The fast kernels that may be used, if they pass their checks. None means all that suit any batch."""
    recompute_layers: int | None = None
    """With `recompute`, how many of each stage's first layers that is for. None means all."""
    offload_activations: bool = False
    mlp_tile: int = 0
    context_groups: str = "whole"
    """This and the next are as in the `parallel` section."""
    overlap_experts: bool = False

    def recomputed(self, layers: int) -> int:
        """How many of a stage's layers are recomputed."""
        return min(self.recompute_layers or layers, layers) if self.recompute else 0

    def __post_init__(self) -> None:
        if self.offload_activations and self.device.type != "cpu" and not has_streams(self.device):
            raise InputError(f"train.offload_activations needs a second stream, which {self.device.type} does not have")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @property
    def attention(self) -> str | None:
        """The GPU's attention kernel, once the kernels are checked."""
        return next((name for name in _ATTENTION if name in (self.kernels or ())), None)

    def broadcast(self, mesh: Mesh) -> "ComputeSettings":
        """Rank 0's settings, on this rank's device."""
        return replace(mesh.world.broadcast_object(self), device=mesh.device)

    def describe(self, spec: ModelSpec) -> str:
        """A line for the log, with the hardware, the precision and the kernels in use."""
        names = self.kernels or ()
        kernels = [] if "cpp_attention" in names else [_ATTENTION.get(self.attention or "", "SDPA per segment")]
        for prefix, label in (("cpp_", "fused CPU kernels"), ("triton_", "Triton kernels")):
            if any(name.startswith(prefix) for name in names):
                kernels.append(label)
        if self.device.type == "cpu" and not available(self.device, self.dtype):
            kernels.append("no fused kernels, which need a C++ compiler with OpenMP")
        if spec.deltanet:
            kernels.append("fla's delta rule" if "fla" in names else "a chunked delta rule")
        if spec.moe:
            grouped = has_grouped_matmul((spec.hidden_size, spec.moe.intermediate_size), self.device, self.dtype)
            kernels.append("grouped expert matmuls" if grouped else "one matmul per expert")
        kernels += ["compiled layers"] if self.compile else []
        if self.recompute:
            kernels.append(
                f"{plural(self.recompute_layers, 'layer')} recomputed"
                if self.recompute_layers
                else "recomputed activations"
            )
        kernels += ["the layers' inputs in CPU memory"] if self.offload_activations else []
        kernels += [f"MLPs in tiles of {self.mlp_tile:,} tokens"] if self.mlp_tile else []
        kernels += ["weights in CPU memory"] if self.offload else []
        return f"{hardware_name(self.device)}; {self.precision} compute; {', '.join(kernels)}"


def device_type(name: str, distributed: bool = False) -> str:
    """The type of device that a setting means on this machine, for one process or for `distributed` ranks.

    `auto` leaves Apple's GPU alone, which every Mac's torch has, and which lacks collectives and many operators.
    """
    if name == "cpu":
        return name
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator else "cpu"
    if name == "auto":
        return "cpu" if found == "mps" else found
    if name != found:
        advice = "; install torch_npu" if name == "npu" and not importlib.util.find_spec("torch_npu") else ""
        raise InputError(f"the device is set to {name}, but torch finds no {name.upper()} device{advice}")
    if distributed and name == "mps":
        raise InputError("torch has no collectives for mps, so it takes one worker, no offloading and no launcher")
    return name


def choose_device(name: str) -> torch.device:
    """The device that a setting means, for a process that runs alone."""
    kind = device_type(name)
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def use_device(kind: str, index: int) -> torch.device:
    """Makes this the process's device, and returns it."""
    if device_type(kind) == "cpu":
        return torch.device("cpu")
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def device_count(kind: str) -> int:
    """How many accelerators of this type the process sees. Asking does not initialise them."""
    return _module(kind).device_count()


def devices_name(kind: str) -> str:
    """What messages call several devices of this type."""
    return "NPUs" if kind == "npu" else "GPUs"


def device_index(kind: str, assigned: list[str]) -> int:
    """torch's index for the device that a scheduler has assigned by its id. It may or may not have hidden the rest."""
    if kind == "cpu" or not assigned or device_count(kind) <= 1:
        return 0
    for variable in _VISIBLE_DEVICES:
        if assigned[0] in (visible := os.environ.get(variable, "").split(",")):
            return visible.index(assigned[0])
    return int(assigned[0])


def collective_backend(kind: str) -> str:
    """torch's back ends for ranks on this type of device: the device's own, and gloo for tensors on the host."""
    return "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"


def survives_fork() -> bool:
    """Whether a fork of this process could use the accelerator, which it cannot once that has been initialised."""
    if not (accelerator := torch.accelerator.current_accelerator()):
        return True
    module = _module(accelerator.type)
    if not hasattr(module, "_is_in_bad_fork"):
        return False
    if not (pid := os.fork()):
        os._exit(module._is_in_bad_fork())
    return not os.waitpid(pid, 0)[1]


def synchronize(device: torch.device) -> None:
    """Waits for the work that is queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def available_cores() -> int:
    """The number of physical cores that this process may use. Hyper-threads gain nothing for matmuls."""
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def set_up_backends() -> None:
    """Keeps fp32 matmuls and convolutions in fp32, and SDPA from choosing cuDNN, for the rest of the process.

    A user's script or container often allows TF32, which can fail the checks, and which workers would not inherit.
    On Hopper, SDPA prefers cuDNN, which plans anew for each length.
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def fast_at_bf16(device: torch.device) -> bool:
    """Whether the device has native bf16. Elsewhere torch emulates it, several times slower than fp32."""
    if device.type in ("cuda", "xpu"):
        return _module(device.type).is_bf16_supported(including_emulation=False)
    if device.type != "cpu":  # Apple's GPUs take bf16, but are no faster at it
        return device.type != "mps" and _module(device.type).is_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def choose_precision(name: str, device: torch.device) -> str:
    """The precision that a setting means on this device."""
    if name == "bf16" and not fast_at_bf16(device):
        log.warning("this device has no bf16 instructions, so fp32 would be much faster")
    if name == "fp8":
        check_fp8(device)
    return name if name != "auto" else "bf16" if fast_at_bf16(device) else "fp32"


def check_fp8(device: torch.device) -> None:
    """Raises unless FP8 training can run on this device."""
    if not importlib.util.find_spec("torchao"):
        raise InputError('train.precision = "fp8" needs torchao: pip install "drivetrain[fp8]"')
    if device.type == "cpu":
        log.warning("a CPU only emulates fp8, so this run is slower than in any other precision")
    elif device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(f'train.precision = "fp8" needs an Ada, Hopper or later GPU, and not {hardware_name(device)}')


def hardware_name(device: torch.device) -> str:
    if device.type == "mps":
        return "Apple GPU"
    if device.type != "cpu":
        return _module(device.type).get_device_name(device)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Peak FLOP/s, for MFU: a known GPU's dense bf16 figure, and otherwise the best of a few large matmuls."""
    if dtype == torch.bfloat16 and (known := known_gpu(hardware_name(device))):
        return known.tflops * 1e12
    size, seconds = 1024 if device.type == "cpu" else 8192, []
    x = torch.linspace(-1, 1, size * size, device=device).to(dtype).view(size, size)
    for _ in range(8):
        start = time.perf_counter()
        F.linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def logit_bytes(device: str, memory: float) -> int:
    """The memory for one chunk of the head's logits. On a CPU, a usual microbatch of up to 50,000 ids fits in one."""
    return 2**28 if device == "cpu" else int(memory // 32)


def default_decode_batch_size(device: str) -> int:
    """The default number of replies that are decoded at once."""
    return 128 if device == "cpu" else 256


def total_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        return _module(device.type).mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *_host_limits()])


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = _module(device.type)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def free_share(mesh: Mesh) -> int:
    """This rank's part of its device's free memory."""
    return free_memory(mesh.device) // _sharers(mesh)


def total_share(mesh: Mesh) -> int:
    """This rank's part of its device's total memory."""
    return total_memory(mesh.device) // _sharers(mesh)


def host_share() -> int:
    """The host memory that a GPU's process may pin: its part of four fifths of what is free."""
    return max(0, _host_room()) * 4 // 5 // current.ranks_on_host


def should_copy_to_host(tensors: list[torch.Tensor]) -> bool:
    """Whether to copy a checkpoint's tensors to host memory, so that they can be written asynchronously.

    A CPU's step takes longer than writing its state, unless that is small. A GPU's is copied if the host has room.
    """
    size = sum(tensor.nbytes for tensor in tensors)
    if any(tensor.device.type not in ("cpu", "meta") for tensor in tensors):
        return 2 * size * current.ranks_on_host < _host_room()
    return size < _SMALL_STATE


def has_room_to_keep(size: int) -> bool:
    """Whether each rank on this host can keep so many bytes for good, in a quarter of what a step's peak leaves."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts it in KiB
    transient = max(0, peak - psutil.Process().memory_info().rss)
    return (4 * size + transient) * current.ranks_on_host < _host_room()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. For some devices, torch raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "MPS backend out of memory", "NPU out of memory")
    )


@contextmanager
def explain_failures(advice: str | Callable[[], str]) -> Iterator[None]:
    """Turns an out-of-memory error into a `RunError` with that advice, and a compiler's error into another."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(f"out of memory; {advice if isinstance(advice, str) else advice()}") from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise RunError(f"compiling failed, so turn train.compile off: {first_line(error)}") from error
        raise


def _module(kind: str) -> Any:
    """torch's module for a type of device, such as `torch.xpu`. It has what `torch.accelerator` lacks."""
    return getattr(torch, kind)


def _sharers(mesh: Mesh) -> int:
    """How many ranks use this rank's device memory. The CPU ranks of one machine all do."""
    return current.ranks_on_host if mesh.device.type == "cpu" else 1


def _host_room() -> int:
    """The free host memory, assuming that each rank on this host uses as much as this one."""
    used = psutil.Process().memory_info().rss * current.ranks_on_host
    return min([psutil.virtual_memory().available, *(limit - used for limit in _host_limits())])


def _host_limits() -> Iterator[int]:
    """This process's cgroup memory limits. A container or a Slurm job may have far less than its machine."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for file in (Path(_CGROUPS, group, "memory.max"), Path(_CGROUPS, "memory", group, "memory.limit_in_bytes")):
                if file.exists() and (limit := file.read_text().strip()).isdecimal():
                    yield int(limit)
