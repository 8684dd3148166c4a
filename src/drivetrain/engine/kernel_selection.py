"""The fast kernels that an engine uses: those that agree with their references on every rank."""

import time
from dataclasses import replace
from functools import partial

import torch

from drivetrain.activity import phase
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.data.packing import pack
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.errors import InputError
from drivetrain.kernels.attention import TIMED, VARLEN
from drivetrain.kernels.cases import KernelSizes, SeededInputs
from drivetrain.kernels.check import DECODING, available_kernels, check
from drivetrain.kernels.dispatch import using
from drivetrain.model.attention import PackedAttention
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.mesh import Mesh

_GAIN = 1.05  # that a later candidate needs, so that noise in a timing seldom changes the choice


@phase("checking the kernels")
def with_checked_kernels(
    compute: ComputeSettings, spec: ModelSpec, mesh: Mesh, decoding: bool = False
) -> ComputeSettings:
    """The settings without the kernels that any rank lacks or that fail their check there.

    The decoding kernels are checked only with `decoding`.
    """
    sizes = sizes_of(spec)
    names = available_kernels(sizes, compute.device, compute.dtype) if compute.kernels != () else []
    names = [name for name in names if (name not in TIMED if compute.kernels is None else name in compute.kernels)]
    due = [name for name in names if decoding or name not in DECODING]
    faults = dict.fromkeys(names) | {name: check(name, sizes, compute.device, compute.dtype) for name in due}
    by_rank = mesh.world.all_gather_object(faults)
    names = [name for name in names if all(name in theirs for theirs in by_rank)]
    passed = [name for name in names if not report_fallback(f"the kernel {name}", [each[name] for each in by_rank])]
    return replace(compute, kernels=tuple(passed))


def sizes_of(spec: ModelSpec) -> KernelSizes:
    """The sizes at which this model's kernels are checked."""
    attention, delta = spec.attention, spec.deltanet
    return KernelSizes(
        hidden_size=spec.hidden_size,
        heads=attention.num_heads,
        kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        vocab_size=spec.vocab_size,
        windowed=any(spec.sliding_windows),
        top_k=spec.moe.top_k if spec.moe else 0,
        qk_norm=attention.qk_norm,
        sinks=attention.sinks,
        deltanet=(delta.num_heads, delta.head_dim, delta.value_dim) if delta else None,
    )


def report_fallback(what: str, faults: list[str | None]) -> bool:
    """Whether any rank has a fault, given each rank's. It logs the first as the reason for a fallback."""
    for rank, fault in enumerate(faults):
        if fault:
            where, who = (f" on rank {rank}", "all ranks use") if len(faults) > 1 else ("", "this run uses")
            log.warning(f"{what}{where} {fault}; {who} the slower reference instead")
            return True
    return False


def with_attention(compute: ComputeSettings, name: str) -> ComputeSettings:
    """The settings with this attention kernel only. cuDNN's keeps a varlen kernel, for batches of uneven lengths."""
    kernels = compute.kernels or ()
    if name not in kernels:
        raise InputError(f"train.attention is {name}, which cannot run this model here in {compute.precision}")
    kept = {name, *[each for each in VARLEN if each in kernels and name == "cudnn"][-1:]}
    return replace(compute, kernels=tuple(each for each in kernels if each in kept or each not in (*VARLEN, "cudnn")))


@phase("timing the attention kernels")
def fastest_attention(
    compute: ComputeSettings, spec: ModelSpec, examples: list[Example], mesh: Mesh
) -> ComputeSettings:
    """The settings with the attention kernel that is fastest on these examples. The slowest rank's time counts."""
    candidates = [name for name in (*reversed(VARLEN), "cudnn") if name in (compute.kernels or ())]
    if len(candidates) < 2 or not examples:
        return compute
    count = max(1, compute.micro_tokens * len(examples) // sum(example.size for example in examples))
    attend = PackedAttention(pack((examples * count)[:count], compute.device).layout, spec, compute.device)
    seconds = {name: _seconds(with_attention(compute, name), spec, attend) for name in candidates}
    by_rank, best = mesh.world.all_gather_object(seconds), candidates[0]
    for name in candidates[1:]:
        if _GAIN * max(theirs[name] for theirs in by_rank) < max(theirs[best] for theirs in by_rank):
            best = name
    log.debug(f"seconds for a microbatch's attention: {seconds}")
    return with_attention(compute, best)


@torch.enable_grad()
def _seconds(compute: ComputeSettings, spec: ModelSpec, attend: PackedAttention) -> float:
    """Attention's time, as the best of a few forward and backward passes through a layer of each window size."""
    tokens, normal = sum(attend.segments.queries), SeededInputs(compute.device, compute.dtype, compute.dtype).normal
    sizes = (spec.attention.num_heads, spec.attention.num_kv_heads, spec.attention.num_kv_heads)
    qkv = [normal(1, heads, spec.attention.head_dim).repeat(tokens, 1, 1).requires_grad_() for heads in sizes]
    layers, times = {window: partial(attend, layer) for layer, window in enumerate(spec.sliding_windows)}, []
    with using(compute.kernels or ()):
        for _ in range(5):
            start = time.perf_counter()
            for layer in layers.values():
                torch.autograd.grad(layer(qkv[0], qkv[1], qkv[2]), qkv, qkv[0].detach())[0][0, 0, 0].item()
            times.append(time.perf_counter() - start)
    return min(times)
