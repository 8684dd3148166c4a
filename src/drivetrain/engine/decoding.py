"""A call to `generate`: a scheduler whose limits suit the memory of every rank, and the ranks' replies."""

from collections.abc import Collection
from itertools import chain

from drivetrain.config.sections import SamplingConfig
from drivetrain.engine.hardware import ComputeSettings, default_decode_batch_size, free_share
from drivetrain.errors import InputError
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.request import OnToken, Reply, Request, Turns
from drivetrain.generation.scheduler import Scheduler, SchedulerLimits
from drivetrain.generation.static_batching import StaticScheduler
from drivetrain.parallel.mesh import Mesh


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


def own_replies(scheduler: Scheduler, requests: list[Request], watch: OnToken, mesh: Mesh) -> list[Reply]:
    """Decodes this rank's share of the requests. Of the ranks that decode together, only the first returns replies."""
    done: dict[tuple[int, int], Reply] = {}
    for reply in scheduler.run(requests):
        if watch:
            watch(reply)
        if reply.done and mesh.tp_group.rank == mesh.pp_group.rank == 0:
            done[reply.key] = reply
    return list(done.values())


def gather_replies(own: list[Reply], count: int, mesh: Mesh) -> list[list[Reply]]:
    """All ranks' replies to each of `count` requests, in the order of their samples."""
    groups: list[list[Reply]] = [[] for _ in range(count)]
    by_rank = mesh.world.all_gather_object(own)
    for reply in sorted(chain(*by_rank), key=lambda reply: reply.sample):
        groups[reply.request].append(reply)
    return groups
