"""Ranks as Ray actors in a placement group. Ray only places them; they talk to each other through torch."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from drivetrain.activity import current
from drivetrain.config.memory import out_of_memory
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.config.sections import LaunchConfig
from drivetrain.console import log, plural
from drivetrain.engine.hardware import RAY_RESOURCES, device_type
from drivetrain.errors import InputError, RankLost, RetryableError, RunError, first_line
from drivetrain.launch.local import cores_each
from drivetrain.launch.network import answers, knock
from drivetrain.launch.rank import Event, Job, ProcessGroupSpec, RankTask, Result
from drivetrain.launch.ray_devices import cluster_device
from drivetrain.launch.ray_worker import RayWorker, forwarded_environment
from drivetrain.launch.supervision.names import listed
from drivetrain.launch.supervision.restarts import SingleAttempt
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.parallel.dims import ParallelDims

Resources = dict[str, float]
_HEAD_SECONDS = 15  # Ray itself ends this process after a minute without its head


def run(job: Job[Result], dims: ParallelDims, config: LaunchedConfig, attempts: SingleAttempt) -> Result:
    """Runs the job on Ray actors, one for each rank, and returns rank 0's result."""
    settings, is_local = config.launch, config.launch.ray == "local"
    if config.device not in ("auto", "cpu", *RAY_RESOURCES):
        raise InputError(f"Ray does not place workers on {config.device} devices; run without launch.ray")
    cpus = cores_each(dims, config, device_type(config.device, distributed=True)) if is_local else settings.cpus or 1
    environment = forwarded_environment(settings.env) | ({"HOME": str(Path.home())} if is_local else {})
    with _connected(settings, cpus * dims.processes) as ray:
        device = device_type(config.device) if is_local else cluster_device(ray, config.device)
        group_spec = ProcessGroupSpec(dims, device, cpus)

        def attempt() -> Result:
            return _attempt(ray, RankTask(job, config.timeout, name=dims.rank_name), group_spec, config, environment)

        return attempts.run(attempt)


def _attempt(
    ray: Any, task: RankTask, group_spec: ProcessGroupSpec, config: LaunchedConfig, environment: dict[str, str]
) -> Any:
    """Runs one attempt, in a new placement group on the nodes that there are by then."""

    def get(call: Any, rank: int) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.OutOfMemoryError as error:
            raise RunError(out_of_memory(config, f"Ray ended {task.name(rank)} on {hosts[rank]}")) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1].rstrip(".")
            if isinstance(error, ray.exceptions.ActorUnavailableError):
                cause = "its process has ended, or its host is down or cut off"
            raise RankLost(f"Ray lost {task.name(rank)} on {hosts[rank]}: {cause}") from error

    with ExitStack() as cleanup:
        resource = RAY_RESOURCES.get(group_spec.device, "")
        each: Resources = {"CPU": group_spec.threads} | ({resource: 1} if resource else {})
        actors, hosts = _place(ray, group_spec.dims, each, config.launch, cleanup)
        calls = [actor.enter.remote(str(Path.cwd()), environment) for actor in actors]
        for rank, call in enumerate(calls):
            if problem := get(call, rank):
                raise InputError(problem)
        address = get(actors[0].open_store.remote(), 0)
        running = [actor.work.remote(task, group_spec, rank, address, resource) for rank, actor in enumerate(actors)]
        asked = {actor.events.remote(0): rank for rank, actor in enumerate(actors)}

        def poll() -> list[Event]:
            events: list[Event] = []
            try:
                for call in ray.wait(running, timeout=0)[0]:  # an actor that could not even begin
                    rank = running.index(call)
                    get(call, rank)
                ray.wait(list(asked), timeout=0.1)
                for call in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]:
                    rank = asked.pop(call)
                    events += get(call, rank)
                    asked[actors[rank].events.remote(current.stop)] = rank
            except RunError as error:
                events.append(("died", rank, error))
            return events

        return supervise(len(actors), config.timeout, poll, name=task.name)


def block_size(dims: ParallelDims, each: Resources, nodes: list[Resources]) -> int:
    """How many neighbouring ranks of a role must share a node: whole expert groups if they fit, else tensor groups."""
    slots = [_slots(node, each) for node in nodes]
    fitting = (n for n in (dims.tp * dims.ep, dims.tp, 1) if sum(count // n * n for count in slots) >= dims.workers)
    return next(fitting, dims.tp)  # nodes may yet join


def bundle_sizes(dims: ParallelDims, each: Resources, nodes: list[Resources]) -> list[int]:
    """The number of ranks in each bundle, in the order of the ranks. A role takes what those before it leave."""
    free, sizes = [dict(node) for node in nodes], list[int]()
    for role in (dims, *dict(dims.roles).values()):
        block = block_size(role, each, free)
        for _ in range(role.workers // block):
            sizes.append(block)
            if node := next((node for node in free if _slots(node, each) >= block), None):
                node.update({kind: node[kind] - amount * block for kind, amount in each.items()})
    return sizes


def bundle_order(sizes: list[int], nodes: list[Any]) -> list[int]:
    """The bundle that each rank gets, given the node of each bundle. Ray spreads bundles over its nodes in any order.

    Bundles of one size can stand in for each other, so neighbours get those of one node.
    """
    by_node = sorted(range(len(sizes)), key=nodes.__getitem__)
    unused = {size: iter([bundle for bundle in by_node if sizes[bundle] == size]) for size in set(sizes)}
    return [bundle for size in sizes for bundle in [next(unused[size])] * size]


def _slots(node: Resources, each: Resources) -> int:
    return int(min(node.get(kind, 0) // amount for kind, amount in each.items()))


def _place(
    ray: Any, dims: ParallelDims, each: Resources, settings: LaunchConfig, cleanup: ExitStack
) -> tuple[list[Any], list[str]]:
    """Reserves a placement group with `each` for every rank. Returns the actors that it starts, and their hosts."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    sizes, timeout = bundle_sizes(dims, each, _nodes(ray)), settings.timeout
    bundles = [{kind: amount * size for kind, amount in each.items()} for size in sizes]
    group = ray.util.placement_group(bundles, strategy="PACK")
    cleanup.push(lambda kind, error, trace: _release(ray, group, settings, error))
    if not group.wait(min(timeout, 5)):
        log.info(f"waiting up to {timeout:g} s for the Ray cluster to have room")
        if timeout <= 5 or not group.wait(timeout - 5):
            raise RunError(_shortage(ray, sizes, each, timeout))

    placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
    names = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    nodes = [(names.get(placed[bundle], "a lost node"), placed[bundle]) for bundle in range(len(sizes))]
    # Rank 0 holds the run folder's lock. Beside the launcher, it cannot be cut off from it and go on holding that.
    here = socket.gethostname()
    order = bundle_order(sizes, [(host != here, host, node) for host, node in nodes])

    others = {kind: amount for kind, amount in each.items() if kind not in ("CPU", "GPU")}
    actor = ray.remote(num_cpus=each["CPU"], num_gpus=each.get("GPU", 0), resources=others, max_concurrency=2)(
        RayWorker
    )
    hosts = [nodes[bundle][0] for bundle in order]
    places = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in order)
    return [actor.options(scheduling_strategy=place).remote() for place in places], hosts


def _release(ray: Any, group: Any, settings: LaunchConfig, error: BaseException | None) -> None:
    """Removes a placement group, which ends its actors. After a fault, it first checks that the head is still there."""
    if isinstance(error, RetryableError):
        head = str(settings.ray) if ":" in str(settings.ray) else ray.get_runtime_context().gcs_address
        if not answers(head, _HEAD_SECONDS):
            cause = f"Ray's head at {head} does not answer either, so it is down or the network is cut"
            raise RunError(f"{error}\n{cause}. The same command resumes the run.", step=error.step) from None
    with suppress(ray.exceptions.GetTimeoutError):  # workers that have lost the head and the launcher end themselves
        ray.util.remove_placement_group(group)


def _nodes(ray: Any) -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _shortage(ray: Any, sizes: list[int], each: Resources, timeout: float) -> str:
    """The message for a placement group that the cluster had no room for."""
    total, free, workers, block = ray.cluster_resources(), ray.available_resources(), sum(sizes), max(sizes)
    lacks = [
        f"they need {amount * workers:g} {kind}s, and {free.get(kind, 0):g} of its {total.get(kind, 0):g} are free"
        for kind, amount in each.items()
        if free.get(kind, 0) < amount * workers
    ]
    bundle = " and ".join(f"{amount * block:g} {kind}s" for kind, amount in each.items())
    reason = (
        "; ".join(lacks) or f"they need {sizes.count(block)} times {bundle} on one node, and too few nodes have that"
    )
    alive = {node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}
    if lost := sorted({node["NodeManagerHostname"] for node in ray.nodes()} - alive):
        reason += f". It has lost {listed(lost, 3)}"
    return f"Ray had no room for {plural(workers, 'worker')} within launch.timeout ({timeout:g} s): {reason}"


@contextmanager
def _connected(settings: LaunchConfig, local_cpus: int) -> Iterator[Any]:
    """Yields the `ray` module, connected. A program that is connected already keeps its connection."""
    with ExitStack() as stack:
        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        if settings.ray == "local":
            stack.enter_context(_private_machine())
            options |= {"num_cpus": local_cpus, "include_dashboard": False, "object_store_memory": 10**8}
        try:
            import ray
        except ImportError:
            raise InputError("launch.ray needs Ray; install it with `pip install ray`") from None
        if not ray.is_initialized():
            try:
                knock(str(settings.ray), settings.timeout)  # Ray itself would retry a dead address for many minutes
                stack.callback(ray.shutdown)
                ray.init(settings.ray, **options)
            except (OSError, ValueError, RuntimeError) as error:
                raise RunError(f"cannot reach Ray at {settings.ray}: {first_line(error)}") from error
        yield ray


@contextmanager
def _private_machine() -> Iterator[None]:
    """Keeps a new Ray on loopback. Unless its home has a bootstrap file, it also asks cloud metadata addresses."""
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        changes = {"HOME": home, "RAY_TMPDIR": home, "HF_HOME": HF_HOME}
        changes |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)
