"""Joining a Ray cluster, or starting a local one.

Ray is imported inside functions: the import takes over a second, and a small job calls only `has_cluster_address`.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from skinray.cluster.local_cluster import run_local_cluster
from skinray.cluster.overrides import override_environment
from skinray.errors import InputError

_NO_TELEMETRY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def has_cluster_address() -> bool:
    """Return whether `connect_to_cluster` would use a running cluster. Ray sets RAY_ADDRESS for a submitted job."""
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return is_connected or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Connect to the cluster at RAY_ADDRESS, or to a local one that lasts for the block. Reuses an open connection."""
    import ray

    if ray.is_initialized():
        yield
        return
    # Ray Data has no other way yet to limit the retries of a task that kills its worker.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    connection = _join_cluster() if has_cluster_address() else run_local_cluster()
    with override_environment(_NO_TELEMETRY_ENVIRONMENT), connection:
        yield


@contextmanager
def _join_cluster() -> Iterator[None]:
    import ray
    from ray.exceptions import AuthenticationError

    try:
        ray.init()
    except (ConnectionError, AuthenticationError, ValueError) as error:
        ray.shutdown()
        raise InputError(f"cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
