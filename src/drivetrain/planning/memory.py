"""A rank's peak memory, from what each part of the engine keeps."""

import math

from drivetrain.config.hardware import Hardware
from drivetrain.engine.hardware import ComputeSettings, default_decode_batch_size, logit_bytes
from drivetrain.engine.model_setup import overlaps_experts
from drivetrain.kernels.attention import widens_backward
from drivetrain.kernels.cpu.attention import is_fused
from drivetrain.kernels.quantization import BLOCK
from drivetrain.model.head import VOCAB_MULTIPLE
from drivetrain.model.quantized_matrix import WIDENED
from drivetrain.model.spec import ModelSpec
from drivetrain.planning.stage_sizes import StageSize
from drivetrain.planning.workload import Microbatches, Workload, microbatches_under

Memory = dict[str, float]
"""Bytes by kind, at the moment when their sum is largest."""

_RUNTIME = {"cpu": 0.35 * 2**30, "cuda": 2 * 2**30}  # Python and its libraries; or CUDA's context and NCCL's buffers
_SLACK = {"cpu": 0.3, "cuda": 0.1}  # what the allocator cannot reuse, as a share of the tensors that come and go
_HOLES = 8  # bytes a parameter that the buffers of sharded layers leave unused in glibc's heap


def peak_memory(
    work: Workload, stage: StageSize, scorer: StageSize | None, compute: ComputeSettings, hardware: Hardware
) -> Memory:
    """A rank's peak memory. It comes as a backward pass starts, as it ends, or while replies are sampled."""
    micro = microbatches_under(work.examples, stage.dims, compute)
    size, on_device = compute.dtype.itemsize, not (compute.offload and hardware.device == "cuda")
    trained = (stage.adapters if work.lora else stage.sharded) * work.trained
    frozen = _frozen_bytes(stage, size) if work.lora or not work.trained else 0
    matrices = trained if work.lora else trained - stage.tables / stage.dims.shards
    state = {
        "weights": on_device * (trained * _trained_bytes(work, stage, compute) + frozen),
        "optimizer": on_device * (trained * work.optim.state_bytes - 4 * matrices * (work.optim.name == "muon")),
        "reference": _frozen_bytes(scorer, size) if scorer and work.resident else 0,
    }
    gradients = on_device * 4 * trained
    if (tower := stage.spec.vision) and stage.first:  # every rank has all of it
        state["tower"] = tower.parameters * size + tower.trained * work.trained * (12 + 4 * (size < 4))
    moments = [_backward_starts(work, stage, micro, compute, hardware), _backward_ends(work, stage, micro, compute)]
    moments[0]["gradients"] = gradients * (micro.number > 1)
    moments[1]["gradients"] = gradients
    if work.rollouts:
        moments.append(_sampling(work, stage, compute, hardware, hardware.memory * 2**30 - sum(state.values())))
    passing = max(moments, key=lambda moment: sum(moment.values()))
    runtime = _RUNTIME[hardware.device] + _SLACK[hardware.device] * sum(passing.values())
    if hardware.device == "cpu" and _uses_fsdp(stage, compute):
        runtime += stage.whole * (_HOLES if work.trained and not work.lora else size)
    return state | passing | {"runtime": runtime}


def host_memory(work: Workload, stage: StageSize, compute: ComputeSettings) -> float:
    """The bytes of activations that a rank offloads."""
    micro = microbatches_under(work.examples, stage.dims, compute)
    passes = min(stage.held, micro.number * stage.dims.interleave)
    layers = compute.recomputed(stage.layers // stage.dims.interleave) * compute.offload_activations
    return (
        passes * layers * micro.most / stage.dims.cp * stage.spec.hidden_size / stage.dims.tp * compute.dtype.itemsize
    )


def _matrix_bytes(spec: ModelSpec, size: int) -> float:
    """The bytes for each frozen parameter of a layer."""
    if not spec.quantize:
        return size
    return 0.5 + size / BLOCK if spec.quantize.scheme == "nf4" else 1


def _frozen_bytes(stage: StageSize, size: int) -> float:
    """The bytes of a rank's part of a frozen model."""
    tables = stage.tables / stage.dims.shards
    return tables * size + (stage.sharded - tables) * _matrix_bytes(stage.spec, size)


def _trained_bytes(work: Workload, stage: StageSize, compute: ComputeSettings) -> float:
    """The bytes for each trained weight: its master, and a working copy where that differs."""
    size = compute.dtype.itemsize
    if not work.optim.master_weights:
        return size
    if _uses_fsdp(stage, compute):
        return 8 if stage.spec.qat else 4
    return 4 + size * (size < 4 or bool(stage.spec.qat))


def _mlp_width(stage: StageSize, tokens: float, compute: ComputeSettings) -> float:
    """The MLP's intermediate size, times the share of the tokens that are in it at once."""
    is_tiled = compute.mlp_tile and (stage.dims.ep == 1 or not stage.block.visits)
    return stage.block.inner * (min(1, compute.mlp_tile / tokens) if is_tiled else 1)


def _uses_fsdp(stage: StageSize, compute: ComputeSettings) -> bool:
    """Whether FSDP manages the weights, and so all_gathers each block before it runs."""
    return stage.dims.shards > 1 or compute.offload


def _backward_starts(
    work: Workload, stage: StageSize, micro: Microbatches, compute: ComputeSettings, hardware: Hardware
) -> Memory:
    """The memory as a backward pass starts: all activations, and the head's logits or one layer's gradients."""
    spec, block, size, tokens = stage.spec, stage.block, compute.dtype.itemsize, micro.most / stage.dims.cp
    learns, fsdp = work.trained and not work.lora, _uses_fsdp(stage, compute)
    activations = _in_flight(work, stage, micro, compute, min(stage.held, micro.number * stage.dims.interleave))
    in_head = 0.0
    if stage.last:
        rows, depths = tokens * work.examples.targets, 1 + spec.mtp_depth
        activations += depths * (tokens / stage.dims.tp + rows) * spec.hidden_size * size
        chunk = logit_bytes(hardware.device, hardware.memory * 2**30)
        logits = min(rows * stage.table / spec.hidden_size * size, chunk)
        in_head = logits * (depths + (hardware.device == "cuda") / 8) + 2 * rows * spec.hidden_size * size
        in_head += stage.table * size * learns * (1 + overlaps_experts(spec, compute, stage.dims))  # for each half
        in_head += stage.table * size * bool(stage.table // spec.hidden_size % VOCAB_MULTIPLE[hardware.device])
    if (tower := spec.vision) and stage.first and work.examples.image_values:
        values = work.examples.image_values * micro.most / work.examples.size
        kept_share = 1 if tower.settings.train == "all" and work.trained and not compute.recompute else 1 / 12
        activations += values * tower.activations_per_value * size * kept_share
    layer = block.common + block.experts
    inner, kept = _mlp_width(stage, tokens, compute), tokens * _saved_per_token(work, stage, tokens, compute)
    # Any layers that keep their activations come last, and have given them up before one is recomputed.
    recomputes = compute.recomputed(stage.layers) >= stage.layers // stage.dims.interleave
    in_layer = kept * (recomputes or not work.trained)
    in_layer += tokens * size * work.trained * (2 * inner + (1 + block.visits) * spec.hidden_size)
    if spec.quantize and not learns:  # a matrix is widened for its matmul, and int8 in two steps
        widened = block.largest if block.experts else min(block.largest, WIDENED[hardware.device])
        in_layer += widened * size * (1 + (spec.quantize.scheme == "int8"))
    waits = stage.last and (fsdp or spec.tied_embeddings)  # the head's gradient, for the embedding's
    in_layer += learns * size * (block.largest + stage.table * waits)
    # By the time that FSDP holds a layer's gradients in fp32, that layer's activations are gone.
    in_layer += fsdp * learns * max(0, 4 * layer - kept * (not recomputes))
    # Attention's turn comes once the MLP's activations are gone, and FSDP still holds the layer after's gradients.
    in_attention = kept * recomputes + _attention_gradients(work, stage, tokens, compute)
    in_attention += learns * (size * block.largest + 4 * block.common * fsdp) - tokens * size * 3 * inner
    gathered = size * stage.tables + 2 * layer * (size if learns else _matrix_bytes(spec, size))
    buffers = max(in_head, in_layer, in_attention * work.trained) + fsdp * gathered
    return {"activations": activations, "buffers": buffers}


def _attention_gradients(work: Workload, stage: StageSize, tokens: float, compute: ComputeSettings) -> float:
    """The bytes that attention's backward pass adds: gradients of its inputs and output, and any fp32 copies."""
    values, sequence = 2 * (stage.block.queries + stage.block.keys), work.examples.sequence
    widened = widens_backward(compute.device, compute.dtype) and not is_fused(compute.device, compute.dtype, sequence)
    return values * (tokens * compute.dtype.itemsize + widened * min(tokens, sequence) * 2 * 4)


def _backward_ends(work: Workload, stage: StageSize, micro: Microbatches, compute: ComputeSettings) -> Memory:
    """The memory as a backward pass ends, with the embedding's dense gradient.

    FSDP copies that and the head's to fp32, and on a CPU its reduce_scatter needs as much again.
    """
    size, learns = compute.dtype.itemsize, work.trained and not work.lora
    if _uses_fsdp(stage, compute):
        reduced = 4 * (1 + (compute.device.type == "cpu")) * learns
        buffers = stage.tables * max(2 * size, reduced + 4 * learns / stage.dims.shards, (size + 4) * learns)
    else:
        buffers = learns * stage.table * size * (1 + stage.spec.tied_embeddings * stage.last) * stage.first
    others = min(stage.held, micro.number * stage.dims.interleave) - 1
    return {"activations": _in_flight(work, stage, micro, compute, others), "buffers": buffers}


def _in_flight(work: Workload, stage: StageSize, micro: Microbatches, compute: ComputeSettings, passes: int) -> float:
    """The bytes of activations that so many of a stage's forward passes keep for their backward passes."""
    state = stage.spec.hidden_size / stage.dims.tp * compute.dtype.itemsize
    tokens, layers = micro.most / stage.dims.cp, stage.layers / stage.dims.interleave
    recomputed = min(compute.recomputed(stage.layers), layers)
    inputs = min(recomputed, 2) if compute.offload_activations else recomputed  # one is in use, and one on its way
    each = inputs * state + (layers - recomputed) * _saved_per_token(work, stage, tokens, compute)
    return passes * tokens * (each * work.trained + state)


def _saved_per_token(work: Workload, stage: StageSize, tokens: float, compute: ComputeSettings) -> float:
    """The activation bytes that a layer saves for a token.

    Under sequence parallelism, a rank saves all tokens' inputs to its two column-parallel matrices.
    """
    spec, dims, block, examples = stage.spec, stage.dims, stage.block, work.examples
    if spec.transformers:
        return spec.transformers.block.activations * compute.dtype.itemsize
    inputs: dict[str, tuple[str, float]]  # for each matrix, the input that it saves and that input's size
    inputs = dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("attention", spec.hidden_size))
    inputs |= dict.fromkeys(("gate_proj", "up_proj"), ("mlp", spec.hidden_size * (1 + block.visits)))
    inner = _mlp_width(stage, tokens, compute)
    inputs["down_proj"] = "down", inner
    inputs["o_proj"] = "out", block.queries * (compute.device.type == "cpu" or dims.cp > 1)
    values = sum(dict(inputs[name] for name in (work.lora.targets if work.lora else inputs) if name in inputs).values())
    keys = max(block.keys, dims.cp * spec.attention.head_dim) / examples.distinct
    around_attention = 2 * spec.hidden_size / dims.tp + block.queries + 2 * keys
    values += around_attention + 2 * inner + block.visits * spec.hidden_size
    values += block.queries * (not is_fused(compute.device, compute.dtype, examples.sequence))
    values += block.saved
    if compute.dtype.itemsize < 4:  # these keep their inputs in fp32
        values += 2 * spec.hidden_size / dims.tp * (spec.norm.kind == "centered")
        values += 2 * spec.hidden_size * bool(spec.moe and spec.moe.sigmoid and block.visits)
    return values * compute.dtype.itemsize


def _sampling(work: Workload, stage: StageSize, compute: ComputeSettings, hardware: Hardware, free: float) -> Memory:
    """The memory while sampling: the KV cache, which takes at most half of what is free, and the buffers.

    Decoding gathers sharded weights, and on a CPU packs them.
    """
    rollouts, size = work.rollouts, compute.dtype.itemsize
    assert rollouts
    is_quantized, fsdp = stage.spec.quantize and work.lora, _uses_fsdp(stage, compute)
    copy = stage.tables * size * (fsdp or hardware.device == "cpu")
    if fsdp or (hardware.device == "cpu" and not is_quantized):
        copy += (stage.whole - stage.tables) * (_matrix_bytes(stage.spec, size) if is_quantized else size)
    replies = math.ceil(rollouts.prompts / stage.dims.decoding_replicas) * rollouts.samples
    slots = min(replies, rollouts.slots or default_decode_batch_size(hardware.device))
    tokens = rollouts.reply + rollouts.prompt / rollouts.samples
    per_token, state = stage.layers * stage.block.cached * size, 2 * stage.layers * stage.block.state * 4
    room = rollouts.cache_gib * 2**30 if rollouts.cache_gib else (free - copy) / 2
    cache = max(min(slots * (tokens * per_token + state), room), (rollouts.prompt + rollouts.reply) * per_token + state)
    return {"buffers": copy + 8 * slots * stage.spec.vocab_size, "cache": cache}
