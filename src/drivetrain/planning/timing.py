"""A step's time: the slowest rank's arithmetic, what it waits for, and the pipeline's bubble."""

import math
from dataclasses import dataclass

from drivetrain.config.hardware import Hardware
from drivetrain.engine.hardware import ComputeSettings, default_decode_batch_size
from drivetrain.engine.model_setup import overlaps_experts
from drivetrain.model.layer_specs import most_heads_on_a_rank
from drivetrain.planning.stage_sizes import StageSize
from drivetrain.planning.workload import Workload, context_size, microbatches

_LINK = 0.75  # the share of a link's peak that a collective reaches
_STREAM = 0.7  # that of the memory's, for element-wise kernels
_LATENCY = {"cpu": 3e-4, "cuda": 2e-5}  # seconds a collective
_OVERLAPPED = 0.75  # of the expert exchanges: a layer's last one has no other half's work beside it
_LAUNCHES = 3e-4  # seconds of the host's time for a layer's forward pass
_HOST_LINK = 25e9  # bytes a second between a GPU and CPU memory
_HOST_BANDWIDTH = 20e9  # each worker's part of the host's


@dataclass(frozen=True)
class Timing:
    """The estimated time of a step or of a microbatch."""

    seconds: float
    waiting: float  # of those, for communication that nothing hides
    bubble: float
    sent: dict[str, float]  # bytes, by axis


def step_time(
    work: Workload, own: StageSize, scorer: StageSize | None, compute: ComputeSettings, hardware: Hardware
) -> Timing:
    """A step's time, if every rank of the pipeline were as slow as this one."""
    dims, size = own.dims, compute.dtype.itemsize
    micro = microbatches(work.examples, dims, compute.micro_tokens)
    backward = (1 if work.lora else 2) * work.trained
    rounds = [_microbatch(work, own, micro.tokens, compute, hardware, backward)]
    rounds += [_microbatch(work, scorer, micro.tokens, compute, hardware, 0)] if scorer else []
    each = sum(timing.seconds for timing in rounds)
    sent = {axis: micro.number * sum(timing.sent[axis] for timing in rounds) for axis in rounds[0].sent}
    # With fewer microbatches than ranks, one must come round before its next stage can start.
    bubble = each * (dims.pp - min(micro.number, dims.pp) + (min(micro.number, dims.pp) - 1) / dims.interleave)

    trained = (own.adapters if work.lora else own.sharded) * work.trained
    replicas = dims.decoding_replicas // dims.shards
    summed = 2 * 4 * trained * (1 - 1 / replicas)
    sent["data"] += summed
    summing = summed / _ring_bandwidth(hardware, replicas, dims.tp * dims.shards)
    memory = _HOST_BANDWIDTH if compute.offload else hardware.bandwidth * 1e9 * _STREAM
    update = trained * (32 + (4 + size) * (size < 4)) / memory
    update *= 6 if work.optim.is_narrow else 1  # each rounding is a few passes of its own
    if work.optim.name == "muon":  # five rounds of three matmuls on each matrix
        update += trained * 25 * own.spec.hidden_size / _peak_flops(hardware, compute) / hardware.matmul
    seconds = micro.number * each + bubble + summing + update + _sampling(work, own, compute, hardware)
    return Timing(seconds, micro.number * sum(timing.waiting for timing in rounds) + summing, bubble, sent)


def _microbatch(
    work: Workload, own: StageSize, total: float, compute: ComputeSettings, hardware: Hardware, back: int
) -> Timing:
    """One microbatch's time on a rank. `back` is the backward pass's matmuls for each of the forward pass's."""
    spec, dims, block, size = own.spec, own.dims, own.block, compute.dtype.itemsize
    tokens, recompute = total / dims.cp, compute.recomputed(own.layers) / own.layers * (back > 0)
    peak, stream = _peak_flops(hardware, compute), hardware.bandwidth * 1e9 * _STREAM
    passes, fused = 1 + recompute + (back > 0), 0.4 if compute.compile else 1
    context = context_size(work.examples, dims, compute)
    halves = 2 if overlaps_experts(spec, compute, dims) else 1

    # A matmul also reads its matrix and its input, and writes its output. That counts when any side is short.
    moved = halves * (block.common + block.experts)
    moved += tokens * (4 * spec.hidden_size + 2 * block.queries + 3 * block.inner)
    matmuls = (2 * tokens * block.used / peak / hardware.matmul + moved * size / stream / 2) * (1 + recompute + back)
    if back and 0 < compute.mlp_tile < tokens:
        matmuls += 2 * tokens * 3 * block.inner * spec.hidden_size / peak / hardware.matmul
    if spec.quantize and back < 2:  # each matmul first writes its matrix out
        matmuls += (block.common + block.experts) * (size + 1) / stream * passes
    mixer = spec.layers[0].mixer
    heads = math.ceil(most_heads_on_a_rank(mixer.num_heads, mixer.num_kv_heads, dims.tp)[0] / context)
    heads_share = heads / mixer.num_heads * context / dims.cp
    attention = 2 * total * spec.mixing_macs(work.examples.sequence) * heads_share / peak / hardware.attention
    attention *= 1 + recompute + 2.5 * (back > 0)
    values = 10 * spec.hidden_size / dims.tp + 8 * (block.queries + block.keys) + 6 * block.inner
    values += 8 * block.visits * spec.hidden_size
    rest = tokens * values * size * fused / stream * (1 + recompute + 2 * (back > 0))
    rest += (block.common + block.experts) * (8 + size) / stream * (back == 2)  # gradients add up in fp32
    working = own.layers * max(matmuls + attention + rest, halves * _LAUNCHES * (1 + recompute + back))
    if spec.vision and own.first:
        macs = total / work.examples.size * work.examples.image_values * spec.vision.macs_per_value
        working += 2 * macs * (3 if back and spec.vision.settings.train == "all" else 1) / peak / hardware.matmul
    if own.last:
        logits = tokens * work.examples.targets * own.table / spec.hidden_size * (1 + spec.mtp_depth)
        working += logits * (2 * spec.hidden_size * (1 + back) / peak / hardware.matmul + 5 * size / stream)

    state, layers = tokens * spec.hidden_size * size, own.layers * passes
    kv_size = max(block.keys, context * spec.attention.head_dim)
    sent = {
        "tensor": 4 * layers * state * (1 - 1 / dims.tp),
        "context": layers * tokens * size * (1 - 1 / context) * 2 * (block.queries + kv_size),
        "expert": 2 * layers * state * block.visits * (1 - 1 / dims.ep),
        "pipeline": (1 + (back > 0)) * dims.interleave * state / dims.tp * (dims.pp > 1),
    }
    calls = halves * layers * (4 * (dims.tp > 1) + 2 * (context > 1) + 3 * (dims.ep > 1))
    waiting = calls * _LATENCY[hardware.device] + sent["tensor"] / _ring_bandwidth(hardware, dims.tp, 1)
    waiting += sent["context"] / _all_to_all_bandwidth(hardware, context, dims.tp)
    routing = sent["expert"] / _all_to_all_bandwidth(hardware, dims.ep, dims.tp)
    is_halved = halves > 1 and total * context / dims.cp > 1.5 * work.examples.size * work.examples.distinct
    waiting += routing - is_halved * _OVERLAPPED * min(routing, working)
    waiting += sent["pipeline"] / _all_to_all_bandwidth(hardware, dims.pp, dims.workers // dims.pp)

    # FSDP gathers the weights for each pass, and sums each microbatch's gradients. On a GPU the layers hide that.
    per_parameter = size * (1 + (back > 0)) + 4 * (back == 2)
    sent["data"] = (own.whole - own.sharded) * per_parameter
    sharding = sent["data"] / _ring_bandwidth(hardware, dims.shards, dims.tp)
    sharding += layers * _LATENCY[hardware.device] * math.sqrt(dims.shards - 1)
    sharding += own.sharded * 4 * (1 + back) / _HOST_LINK * (compute.offload and hardware.device == "cuda")
    prefetches = hardware.device == "cuda" and dims.shards > 1  # with one shard, FSDP copies each layer as it is due
    hidden = min(sharding * (1 - own.tables / own.whole), working) * 0.85 * prefetches
    waiting += sharding - hidden
    return Timing(working + waiting, waiting, 0, sent)


def _sampling(work: Workload, own: StageSize, compute: ComputeSettings, hardware: Hardware) -> float:
    """The seconds for a step's rollouts. A token passes the stages in turn, and each reads all its weights."""
    if not (rollouts := work.rollouts):
        return 0
    dims, size, peak = own.dims, compute.dtype.itemsize, _peak_flops(hardware, compute) * hardware.matmul
    prompts = math.ceil(rollouts.prompts / dims.decoding_replicas)
    slots = min(prompts * rollouts.samples, rollouts.slots or default_decode_batch_size(hardware.device))
    used = own.layers * own.block.used + own.table * own.last
    cache = (
        slots * own.layers * ((rollouts.prompt + rollouts.reply / 2) * own.block.cached + own.block.state * 8 / size)
    )
    token = (own.whole + cache) * size / (hardware.bandwidth * 1e9 * _STREAM) + 2 * slots * used / peak
    captured = hardware.device == "cuda" and dims.tp * dims.pp * dims.ep == 1
    token = max(token, own.layers * _LAUNCHES * (not captured))
    token += own.layers * 2 * _LATENCY[hardware.device] * (dims.tp * dims.ep > 1)
    prefill = 2 * prompts * rollouts.prompt * own.layers * own.block.used / peak
    return dims.pp * (prefill + prompts * rollouts.samples / slots * rollouts.reply * token)


def _peak_flops(hardware: Hardware, compute: ComputeSettings) -> float:
    """The device's peak FLOP/s in the compute precision."""
    return 1e12 * (hardware.fp32_tflops if compute.precision == "fp32" else hardware.tflops)


def _ring_bandwidth(hardware: Hardware, members: int, stride: int) -> float:
    """A ring collective's bytes a second. A group's members in one node pool their links to the network."""
    if members * stride <= hardware.node:
        return hardware.link * 1e9 * _LINK
    return min(hardware.link, hardware.network * max(1, hardware.node // stride)) * 1e9 * _LINK


def _all_to_all_bandwidth(hardware: Hardware, members: int, stride: int) -> float:
    """An all_to_all's bytes a second, for a group whose ranks are `stride` apart."""
    near = min(members, max(1, hardware.node // stride))
    far = (members - near) / max(1, members - 1)
    return 1e9 * _LINK / max(far / hardware.network, (1 - far) / hardware.link)
