"""The scheduler for a call to `generate`, with limits that suit the memory of every rank."""

from collections.abc import Collection

from drivetrain.config.sections import SamplingConfig
from drivetrain.engine.hardware import ComputeSettings, default_decode_batch_size, free_share
from drivetrain.errors import InputError
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.request import Request, Turns
from drivetrain.generation.scheduler import Scheduler, SchedulerLimits
from drivetrain.generation.static_batching import StaticScheduler


def make_scheduler(
    model: InferenceModel,
    requests: list[Request],
    sampling: SamplingConfig,
    stop_tokens: Collection[int],
    compute: ComputeSettings,
    turns: Turns | None,
) -> Scheduler:
    """It is a collective. With `turns`, the cache gets half of the memory, and paused replies the rest."""
    mesh = model.mesh
    budget = (sampling.cache_gib * 2**30 if sampling.cache_gib else free_share(mesh) / 2) / (2 if turns else 1)
    slots = sampling.batch_size or default_decode_batch_size(model.device.type)
    if model.state_bytes:  # recurrent states, a slot's and a waiting prompt's, take up to half
        slots = max(1, min(slots, int(budget / 4 / model.state_bytes)))
        budget = max(budget - 2 * slots * model.state_bytes, budget / 2)
    by_rank = mesh.world.all_gather_object((int(budget / model.bytes_per_token), slots))
    room, slots = map(min, zip(*by_rank, strict=True))
    limits = SchedulerLimits(slots, room, min(room, compute.micro_tokens // mesh.dims.cp))
    scheduler = (StaticScheduler if model.static else Scheduler)(model, sampling, stop_tokens, limits, turns)
    longest = max((len(request.prompt) + scheduler.limit(request) for request in requests), default=0)
    if sampling.cache_gib and longest > room:
        raise InputError(
            f"sampling.cache_gib ({sampling.cache_gib:g}) has room for {room:,} tokens, "
            f"but one prompt with its longest reply needs {longest:,}"
        )
    return scheduler
