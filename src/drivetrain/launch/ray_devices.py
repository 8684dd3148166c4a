"""Which kind of device a Ray cluster has, or can start."""

import time
from contextlib import suppress
from typing import Any

from drivetrain.console import log
from drivetrain.engine.hardware import RAY_RESOURCES

_AUTOSCALER_SECONDS = 20  # it looks at the demand every 5 s


def cluster_device(ray: Any, setting: str) -> str:
    """The type of device that a setting means on this cluster."""
    if setting != "auto":
        return setting
    for device, resource in RAY_RESOURCES.items():
        if resource in ray.cluster_resources():
            return device
    device, resource = next(iter(RAY_RESOURCES.items()))
    # The autoscaler's state is no public API of Ray's. Without it, the nodes that are there decide.
    with suppress(ImportError, AttributeError, ray.exceptions.RayError):
        if _can_start(ray, resource):
            return device
    log.info(f"The Ray cluster has no GPU, so its CPUs are used. To wait for GPUs, set the device to {device}.")
    return "cpu"


def _can_start(ray: Any, resource: str) -> bool:
    """Whether an autoscaler starts a node when asked for this resource. There is no other way to learn its types."""
    if not any(node.ray_node_type_name for node in _status(ray).cluster_resource_state.node_states):
        return False
    group, deadline = ray.util.placement_group([{resource: 1}]), time.monotonic() + _AUTOSCALER_SECONDS
    try:
        while resource not in ray.cluster_resources():
            state = _status(ray).autoscaling_state
            refused = (request for gang in state.infeasible_gang_resource_requests for request in gang.requests)
            if any(resource in request.resources_bundle for request in refused):
                return False
            if time.monotonic() > deadline:
                return bool(
                    state.pending_instance_requests or state.pending_instances or state.failed_instance_requests
                )
            time.sleep(0.5)
        return True
    finally:
        ray.util.remove_placement_group(group)


def _status(ray: Any) -> Any:
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    client = ray._raylet.GcsClient(ray.get_runtime_context().gcs_address)
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_AUTOSCALER_SECONDS))
