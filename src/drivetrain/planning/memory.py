"""A rank's peak memory, from what each part of the engine keeps."""

import math

from drivetrain.config.hardware import Hardware
from drivetrain.engine.hardware import ComputeSettings, logit_bytes, usual_slots
from drivetrain.kernels.cpu.attention import is_fused
from drivetrain.planning.stage_sizes import StageSize
from drivetrain.planning.workload import Microbatches, Workload

Memory = dict[str, float]
"""Bytes by kind, at the moment when their sum is largest."""

_RUNTIME = {"cpu": 0.35 * 2**30, "cuda": 2 * 2**30}  # Python and its libraries; or CUDA's context and NCCL's buffers
_SLACK = {"cpu": 0.3, "cuda": 0.1}  # what the allocator cannot reuse, as a share of the tensors that come and go
_HOLES = 8  # bytes a parameter that the buffers of sharded layers leave unused in glibc's heap


def peak_memory(
    work: Workload,
    own: StageSize,
    scorer: StageSize | None,
    micro: Microbatches,
    compute: ComputeSettings,
    hardware: Hardware,
) -> Memory:
    """The peak comes as a backward pass starts, as it ends, or while replies are sampled."""
    size, on_device = compute.dtype.itemsize, not (compute.offload and hardware.device == "cuda")
    trained = (own.adapters if work.lora else own.sharded) * work.trained
    frozen = own.sharded * (bool(work.lora) or not work.trained)
    copies = size * (size < 4 and not _gathers(own, compute))
    matrices = (trained if work.lora else trained - own.tables / own.dims.shards) * work.muon
    state = {
        "weights": on_device * (trained * (4 + copies) + frozen * size),
        "optimizer": on_device * 4 * (2 * trained - matrices),
        "reference": scorer.sharded * size if scorer and work.resident else 0,
    }
    gradients = on_device * 4 * trained
    moments = [_backward_starts(work, own, micro, compute, hardware), _backward_ends(work, own, micro, compute)]
    moments[0]["gradients"] = gradients * (micro.number > 1)
    moments[1]["gradients"] = gradients
    if work.rollouts:
        moments.append(_sampling(work, own, compute, hardware, hardware.memory * 2**30 - sum(state.values())))
    passing = max(moments, key=lambda moment: sum(moment.values()))
    runtime = _RUNTIME[hardware.device] + _SLACK[hardware.device] * sum(passing.values())
    if hardware.device == "cpu" and _gathers(own, compute):
        runtime += own.whole * (_HOLES if work.trained and not work.lora else size)
    return state | passing | {"runtime": runtime}


def _gathers(own: StageSize, compute: ComputeSettings) -> bool:
    return own.dims.shards > 1 or compute.offload


def _backward_starts(
    work: Workload, own: StageSize, micro: Microbatches, compute: ComputeSettings, hardware: Hardware
) -> Memory:
    """All activations are there, and beside them either the head's logits or the gradients of one layer."""
    spec, block, size, tokens = own.spec, own.block, compute.dtype.itemsize, micro.most / own.dims.cp
    learns, gathers = work.trained and not work.lora, _gathers(own, compute)
    activations = _waiting(work, own, micro, compute, min(own.held, micro.number * own.dims.interleave))
    in_head = 0.0
    if own.last:
        rows, depths = tokens * work.examples.targets, 1 + spec.mtp_depth
        activations += depths * (tokens / own.dims.tp + rows) * spec.hidden_size * size
        logits = min(rows * own.table / spec.hidden_size * size, logit_bytes(hardware.device, hardware.memory * 2**30))
        in_head = logits * (depths + (hardware.device == "cuda") / 8) + 2 * rows * spec.hidden_size * size
        in_head += own.table * size * learns
    layer = block.common + block.experts
    kept = tokens * _kept(work, own, compute)
    in_layer = kept * (compute.recompute or not work.trained)
    in_layer += tokens * size * work.trained * (2 * block.inner + (1 + block.visits) * spec.hidden_size)
    waits = own.last and (gathers or spec.tied_embeddings)  # the head's gradient, for the embedding's
    in_layer += learns * size * (block.largest + own.table * waits)
    # By the time that FSDP holds a layer's gradients in fp32, that layer's activations are gone.
    in_layer += gathers * learns * max(0, 4 * layer - kept * (not compute.recompute))
    return {"activations": activations, "buffers": max(in_head, in_layer) + gathers * size * (own.tables + 2 * layer)}


def _backward_ends(work: Workload, own: StageSize, micro: Microbatches, compute: ComputeSettings) -> Memory:
    """The embedding's gradient is dense. FSDP copies it and the head's to fp32, and CPU ranks trade all of that."""
    size, learns = compute.dtype.itemsize, work.trained and not work.lora
    if _gathers(own, compute):
        reduced = 4 * (1 + (compute.device.type == "cpu")) * learns
        buffers = own.tables * max(2 * size, reduced + 4 * learns / own.dims.shards, (size + 4) * learns)
    else:
        buffers = learns * own.table * size * (1 + own.spec.tied_embeddings * own.last) * own.first
    others = min(own.held, micro.number * own.dims.interleave) - 1
    return {"activations": _waiting(work, own, micro, compute, others), "buffers": buffers}


def _waiting(work: Workload, own: StageSize, micro: Microbatches, compute: ComputeSettings, passes: int) -> float:
    """What that many forward passes of a stage keep for their backward passes."""
    state = own.spec.hidden_size / own.dims.tp * compute.dtype.itemsize
    each = own.layers / own.dims.interleave * (state if compute.recompute else _kept(work, own, compute))
    return passes * micro.most / own.dims.cp * (each * work.trained + state)


def _kept(work: Workload, own: StageSize, compute: ComputeSettings) -> float:
    """Bytes that a layer keeps for a token. A tensor rank keeps all tokens' inputs to its two first matrices."""
    spec, dims, block, examples = own.spec, own.dims, own.block, work.examples
    inputs: dict[str, tuple[str, float]] = dict.fromkeys(
        ("q_proj", "k_proj", "v_proj"), ("attention", spec.hidden_size)
    )
    inputs |= dict.fromkeys(("gate_proj", "up_proj"), ("mlp", spec.hidden_size * (1 + block.visits)))
    inputs["down_proj"] = "down", block.inner
    inputs["o_proj"] = "out", block.queries * (compute.device.type == "cpu" or dims.cp > 1)
    values = sum(dict(inputs[name] for name in (work.lora.targets if work.lora else inputs) if name in inputs).values())
    keys = max(block.keys, dims.cp * spec.head_dim) / examples.distinct
    values += (
        2 * spec.hidden_size / dims.tp + block.queries + 2 * keys + 2 * block.inner + block.visits * spec.hidden_size
    )
    values += block.queries * (not is_fused(compute.device, compute.dtype, examples.sequence))
    values += (block.queries + 2 * block.keys) * spec.qk_norm
    return values * compute.dtype.itemsize


def _sampling(work: Workload, own: StageSize, compute: ComputeSettings, hardware: Hardware, free: float) -> Memory:
    """Decoding gathers sharded weights, and on a CPU packs them. The cache takes at most half of what is free."""
    rollouts, size = work.rollouts, compute.dtype.itemsize
    assert rollouts
    copy = own.whole * size * (_gathers(own, compute) or hardware.device == "cpu")
    replies = math.ceil(rollouts.prompts / own.dims.decoding_replicas) * rollouts.samples
    slots = min(replies, rollouts.slots or usual_slots(hardware.device))
    tokens = rollouts.reply + rollouts.prompt / rollouts.samples
    per_token = 2 * own.layers * own.block.keys * size
    room = rollouts.cache_gib * 2**30 if rollouts.cache_gib else (free - copy) / 2
    cache = max(min(slots * tokens * per_token, room), (rollouts.prompt + rollouts.reply) * per_token)
    return {"buffers": copy + 8 * slots * own.spec.vocab_size, "cache": cache}
