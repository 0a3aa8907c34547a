"""Every use of Ray's private API, each with its reason. Review this module before changing the pin on Ray.

Each function imports what it needs, so that using one does not import Train or Serve for the others.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from skinray.cluster.overrides import override_attribute, override_environment

if TYPE_CHECKING:
    from ray.autoscaler.v2.schema import ClusterStatus
    from ray.serve.schema import ServeInstanceDetails
    from ray.train.torch import TorchTrainer

T = TypeVar("T")

# For `ray.init`. Prestarted workers lack the job's runtime_env, so they would never be used. No public option exists.
NO_PRESTART_OPTIONS: Mapping[str, Any] = {
    "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
}


def reset_auth_token_cache() -> None:
    """Make this process read its Ray token again. Ray caches the first one, and each local cluster has its own."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Make a cluster that is started in the block listen only on loopback.

    Ray's only switch is an environment variable. Child processes read it, but this process did so on import.
    """
    from ray._private import ray_constants

    with (
        override_environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def get_raylet_pid() -> int:
    """Return the process id of the raylet that this process started. No public API gives it."""
    from ray._private import worker

    node: Any = worker._global_node
    (raylet,) = node.all_processes["raylet"]
    return int(raylet.process.pid)


def redirect_driver_notices(handle_notice: Callable[[str], object]) -> AbstractContextManager[None]:
    """Pass Ray's notices, such as a worker's death, to `handle_notice`. Ray prints them despite `log_to_driver`."""
    from ray._private import worker

    def forward_notice(notice: Mapping[str, list[str]], **_: object) -> None:
        handle_notice("\n".join(notice["lines"]))

    return override_attribute(worker, "print_to_stdstream", forward_notice)


def get_autoscaler_status() -> "ClusterStatus":
    """Return the autoscaler's view of the cluster. The public `ray.nodes()` omits nodes that are still launching."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address)


def get_serve_controller() -> Any:
    """Return the handle of Serve's controller. Serve has no public call for its HTTP host, routes or proxy actors."""
    import ray
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

    return ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE)


def get_serve_http_host() -> str:
    """Return the address on which Serve's proxies listen. A proxy's start-up hook is not given the HTTP options."""
    import ray

    options: Any = ray.get(get_serve_controller().get_http_config.remote())
    return str(options.host)


def get_serve_details(timeout_seconds: float) -> "ServeInstanceDetails":
    """Return the state of Serve's applications. The public `serve.status()` has no timeout and no route prefixes."""
    import ray
    from ray.serve.schema import ServeInstanceDetails

    fields: Any = ray.get(get_serve_controller().get_serve_instance_details.remote(), timeout=timeout_seconds)
    return ServeInstanceDetails(**fields)


def call_in_serve_proxies(function: Callable[[], T], timeout_seconds: float) -> list[T]:
    """Return the result of `function` in each proxy's process. `serve.shutdown` kills proxies without draining."""
    import ray

    proxies: Any = ray.get(get_serve_controller().get_proxies.remote(), timeout=timeout_seconds)
    calls = [proxy.__ray_call__.remote(lambda _: function()) for proxy in proxies.values()]
    return ray.get(calls, timeout=timeout_seconds)


def create_torch_trainer(train_loop: Callable[..., Any], **options: Any) -> "TorchTrainer":
    """Return `TorchTrainer(train_loop, **options)` with a shorter shutdown timeout.

    In Ray 2.61 the placement-group cleaner often stops without replying, and by default `fit` then waits for 12 s.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    class FastShutdownTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            defaults = super()._create_default_callbacks()  # type: ignore[misc]
            callbacks = [callback for callback in defaults if not isinstance(callback, PlacementGroupCleanerCallback)]
            return [*callbacks, PlacementGroupCleanerCallback(check_interval_s=0.5, stop_timeout=1)]

    return FastShutdownTrainer(train_loop, **options)
