"""Ranks as Ray actors in a placement group. Ray only places them; they talk to each other through torch."""

import logging
import os
import queue
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from huggingface_hub.constants import HF_HOME

from drivetrain.activity import current
from drivetrain.config.memory import out_of_memory
from drivetrain.config.recipe import LaunchedConfig
from drivetrain.config.sections import LaunchConfig
from drivetrain.console import log, plural
from drivetrain.engine.hardware import wants_cuda
from drivetrain.errors import InputError, RankLost, RunError, first_line
from drivetrain.launch.local import cores_each
from drivetrain.launch.rank import Event, Job, ProcessGroupSpec, RankTask, Result, serve
from drivetrain.launch.supervision.restarts import SingleAttempt
from drivetrain.launch.supervision.supervisor import supervise
from drivetrain.parallel.dims import ParallelDims

Resources = dict[str, float]


def run(job: Job[Result], dims: ParallelDims, config: LaunchedConfig, attempts: SingleAttempt) -> Result:
    """Runs the job on Ray actors, one for each rank, and returns rank 0's result."""
    settings, device = config.launch, config.device
    cpus = cores_each(dims, config, wants_cuda(device)) if settings.ray == "local" else settings.cpus or 1
    home = {"HOME": str(Path.home())} if settings.ray == "local" else {}
    with _connected(settings, cpus * dims.workers) as ray:
        cuda = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
        group_spec = ProcessGroupSpec(dims, cuda, cpus)
        return attempts.run(lambda: _attempt(ray, RankTask(job, config.timeout), group_spec, config, home))


def _attempt(
    ray: Any, task: RankTask, group_spec: ProcessGroupSpec, config: LaunchedConfig, home: dict[str, str]
) -> Any:
    """Runs one attempt, in a new placement group on the nodes that there are by then."""

    def get(call: Any, rank: int) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.OutOfMemoryError as error:
            raise RunError(out_of_memory(config, f"Ray ended rank {rank}")) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1].rstrip(".")
            if isinstance(error, ray.exceptions.ActorUnavailableError):
                cause = "its process or its node is gone"
            raise RankLost(f"Ray lost rank {rank}: {cause}") from error

    with ExitStack() as cleanup:
        each: Resources = {"CPU": group_spec.threads} | ({"GPU": 1} if group_spec.cuda else {})
        actors = _place(ray, group_spec.dims, each, config.launch.timeout, cleanup)
        calls = [actor.enter.remote(str(Path.cwd()), home) for actor in actors]
        for rank, call in enumerate(calls):
            if problem := get(call, rank):
                raise InputError(problem)
        address = get(actors[0].open_store.remote(), 0)
        running = [actor.work.remote(task, group_spec, rank, address) for rank, actor in enumerate(actors)]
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

        return supervise(len(actors), config.timeout, poll)


def block_size(dims: ParallelDims, each: Resources, nodes: list[Resources]) -> int:
    """How many neighbouring ranks must share a node: whole expert groups if they fit, else tensor groups."""
    slots = [min(node.get(kind, 0) // amount for kind, amount in each.items()) for node in nodes]
    fitting = (n for n in (dims.tp * dims.ep, dims.tp, 1) if sum(count // n * n for count in slots) >= dims.workers)
    return next(fitting, dims.tp)  # nodes may yet join


def _place(ray: Any, dims: ParallelDims, each: Resources, timeout: float, cleanup: ExitStack) -> list[Any]:
    """Reserves a placement group with `each` for every rank, and starts the actors in it."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    block = block_size(dims, each, _nodes(ray))
    bundles = [{kind: amount * block for kind, amount in each.items()}] * (dims.workers // block)
    group = ray.util.placement_group(bundles, strategy="PACK")
    cleanup.callback(ray.util.remove_placement_group, group)  # this also ends the actors
    if not group.wait(min(timeout, 5)):
        log.info(f"waiting up to {timeout:g} s for the Ray cluster to have room")
        if timeout <= 5 or not group.wait(timeout - 5):
            raise RunError(_shortage(ray, dims.workers, each, block, timeout))

    actor = ray.remote(num_cpus=each["CPU"], num_gpus=each.get("GPU", 0), max_concurrency=2)(_Worker)
    places = (PlacementGroupSchedulingStrategy(group, rank // block) for rank in range(dims.workers))
    return [actor.options(scheduling_strategy=place).remote() for place in places]


def _nodes(ray: Any) -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _shortage(ray: Any, workers: int, each: Resources, block: int, timeout: float) -> str:
    """The message for a placement group that the cluster had no room for."""
    total, free = ray.cluster_resources(), ray.available_resources()
    lacks = [
        f"they need {amount * workers:g} {kind}s, and {free.get(kind, 0):g} of its {total.get(kind, 0):g} are free"
        for kind, amount in each.items()
        if free.get(kind, 0) < amount * workers
    ]
    bundle = " and ".join(f"{amount * block:g} {kind}s" for kind, amount in each.items())
    reason = "; ".join(lacks) or f"they need {workers // block} times {bundle} on one node, and too few nodes have that"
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
                _knock(settings)
                stack.callback(ray.shutdown)
                ray.init(settings.ray, **options)
            except (OSError, ValueError, RuntimeError) as error:
                raise RunError(f"cannot reach Ray at {settings.ray}: {first_line(error)}") from error
        yield ray


def _knock(settings: LaunchConfig) -> None:
    """Checks that the cluster's address accepts connections. Ray itself would retry a dead one for many minutes."""
    host, _, port = str(settings.ray).rpartition("://")[2].rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), settings.timeout).close()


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


class _Worker:
    """The Ray actor of one rank. One thread runs the job, while the other answers the launcher."""

    def __init__(self) -> None:
        import ray

        self.host: str = ray.util.get_node_ip_address()
        self.outbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.store: dist.Store | None = None
        # By default gloo goes by the host's name, which need not lead to the address that other nodes know.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self.host for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                if self.host == "127.0.0.1":
                    os.environ["NCCL_SOCKET_IFNAME"] = interface

    def enter(self, folder: str, environment: dict[str, str]) -> str | None:
        """Takes on the launcher's environment and working directory, and returns what went wrong, if anything."""
        os.environ.update(environment)
        try:
            os.chdir(folder)
        except OSError:
            return f"{socket.gethostname()} has no folder {folder}; start from one that all nodes share"
        return None

    def open_store(self) -> tuple[str, int]:
        """Starts the rendezvous `TCPStore`, on our own socket because its own would listen on every interface."""
        listener = socket.create_server((self.host, 0), family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        address = self.host, listener.getsockname()[1]
        self.store = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return address

    def work(self, task: RankTask, group_spec: ProcessGroupSpec, rank: int, address: tuple[str, int]) -> None:
        serve(task, rank, lambda: group_spec.join(self.store or dist.TCPStore(*address), rank, 0), self.outbox.put)

    def events(self, stop: int) -> list[Event]:
        """Takes the launcher's stop signal, or 0, and returns the rank's new events after a short wait for one."""
        current.stop = stop
        events = []
        with suppress(queue.Empty):
            events.append(self.outbox.get(timeout=5))
            while True:
                events.append(self.outbox.get_nowait())
        return events
