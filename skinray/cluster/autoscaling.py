"""Requesting nodes from Ray's autoscaler, which tells a job neither their size nor how many it may add."""

import logging
import time

from skinray.cluster.ray_internals import get_autoscaler_status
from skinray.errors import SkinrayError

# The autoscaler polls demands every 5 s. If no node is launching after this long, it cannot satisfy the demand.
LAUNCH_TIMEOUT_SECONDS = 30
STARTUP_TIMEOUT_SECONDS = 1800
_POLL_INTERVAL_SECONDS = 0.5
_MAX_BUNDLE_COUNT = 4096

logger = logging.getLogger(__name__)


def is_autoscaler_enabled() -> bool:
    """Return whether an autoscaler manages the cluster: the launcher and KubeRay give each node an instance id."""
    status = get_autoscaler_status()
    return any(node.instance_id for node in status.active_nodes + status.idle_nodes)


def wait_for_resources(resource: str, count: int) -> None:
    """Wait until the cluster has `count` of `resource` ("CPU" or "GPU"), or the autoscaler stops launching nodes.

    Raise SkinrayError if nodes are still launching after STARTUP_TIMEOUT_SECONDS.
    """
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    def has_resources() -> bool:
        return bool(ray.cluster_resources().get(resource, 0) >= count)

    if has_resources() or count > _MAX_BUNDLE_COUNT or not is_autoscaler_enabled():
        return
    logger.warning("Waiting for the autoscaler to add nodes.")
    # Unlike `request_resources`, a placement group ends with its job, so a killed job keeps no machine running.
    demand = placement_group([{resource: 1}] * count)
    start_time = time.monotonic()
    last_launch_time = start_time
    try:
        while not has_resources() and time.monotonic() - last_launch_time < LAUNCH_TIMEOUT_SECONDS:
            if time.monotonic() - start_time > STARTUP_TIMEOUT_SECONDS:
                raise SkinrayError(
                    f"the cluster's new nodes did not start in {STARTUP_TIMEOUT_SECONDS} s: see `ray status`"
                )
            status = get_autoscaler_status()
            if status.pending_launches or status.pending_nodes:
                last_launch_time = time.monotonic()
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        remove_placement_group(demand)
