"""The fast kernels that an engine uses: those that agree with their references on every rank."""

import time
from dataclasses import replace

import torch

from drivetrain.activity import phase
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.data.packing import pack
from drivetrain.engine.hardware import ComputeSettings, set_up_backends
from drivetrain.errors import InputError
from drivetrain.kernels.attention import TIMED, VARLEN, Segments, attention
from drivetrain.kernels.cases import KernelSizes, SeededInputs
from drivetrain.kernels.check import DECODING, available_kernels, check
from drivetrain.kernels.dispatch import using
from drivetrain.model.attention import PackedAttention
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.mesh import Mesh

_GAIN = 1.05  # that a later candidate needs, so that noise in a timing seldom changes the choice
_LONGEST_TIMED = 2**15  # tokens of a sequence. A far longer one would take minutes, and may fit no single rank


@phase("checking the kernels")
def with_checked_kernels(
    compute: ComputeSettings, spec: ModelSpec, mesh: Mesh, decoding: bool = False
) -> ComputeSettings:
    """The settings without the kernels that any rank lacks or that fail their check there.

    The decoding kernels are checked only with `decoding`. torch's own are set up first, as they are the references.
    """
    set_up_backends()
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
    mixer, delta = spec.attention, spec.deltanet
    return KernelSizes(
        hidden_size=spec.hidden_size,
        heads=mixer.num_heads,
        kv_heads=mixer.num_kv_heads,
        head_dim=mixer.head_dim,
        vocab_size=spec.vocab_size,
        windowed=any(spec.sliding_windows),
        top_k=spec.moe.top_k if spec.moe else 0,
        qk_norm=mixer.qk_norm,
        sinks=mixer.sinks,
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
    whole = PackedAttention(pack((examples * count)[:count], compute.device).layout, spec, compute.device).segments
    queries, keys = ([min(length, _LONGEST_TIMED) for length in side] for side in (whole.queries, whole.keys))
    segments = Segments(queries, keys, compute.device)
    seconds = {name: _seconds(with_attention(compute, name), spec, segments) for name in candidates}
    by_rank, best = mesh.world.all_gather_object(seconds), candidates[0]
    for name in candidates[1:]:
        if _GAIN * max(theirs[name] for theirs in by_rank) < max(theirs[best] for theirs in by_rank):
            best = name
    log.debug(f"seconds for a microbatch's attention: {seconds}")
    return with_attention(compute, best)


@torch.enable_grad()
def _seconds(compute: ComputeSettings, spec: ModelSpec, segments: Segments) -> float:
    """Attention's time, as the best of a few forward and backward passes through a layer of each window size."""
    normal, sizes, times = SeededInputs(compute.device, compute.dtype, compute.dtype).normal, spec.attention, []
    shapes = [(sum(segments.queries), sizes.num_heads), *[(sum(segments.keys), sizes.num_kv_heads)] * 2]
    q, k, v = (normal(1, heads, sizes.head_dim).repeat(tokens, 1, 1).requires_grad_() for tokens, heads in shapes)
    with using(compute.kernels or ()):
        for _ in range(5):
            start = time.perf_counter()
            for window in set(spec.sliding_windows):
                torch.autograd.grad(attention(q, k, v, segments, window), (q, k, v), q.detach())[0][0, 0, 0].item()
            times.append(time.perf_counter() - start)
    return min(times)
