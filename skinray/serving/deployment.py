"""The Ray Serve application, which `skinray serve` runs and deploy/serve.yaml imports."""

from dataclasses import replace

import ray
from pydantic import BaseModel, ConfigDict
from ray import serve
from starlette.types import ASGIApp

from skinray import storage
from skinray.bundle import read_manifest
from skinray.cluster import WorkerPlan, get_serve_http_host, is_autoscaler_enabled, plan_workers
from skinray.errors import InputError, SkinrayError
from skinray.results import ensure_results_directory
from skinray.serving.auth import get_required_token_digest
from skinray.serving.availability import DEPLOYMENT_NAME
from skinray.serving.protocol import RETRY_AFTER_SECONDS

_MAX_REQUESTS_PER_CPU_REPLICA = 32
_MAX_REQUESTS_PER_GPU_REPLICA = 256
_MAX_QUEUED_REQUESTS = 256


class ServeSettings(BaseModel):
    """The `args` of the application in a Serve config file."""

    model_config = ConfigDict(extra="forbid")

    model: str
    out: str
    min_replicas: int | None = None
    max_replicas: int | None = None


@serve.ingress()
class ScoringReplica:
    """The actor that Serve runs for each replica."""

    def __init__(self, model_uri: str, results_uri: str, thread_count: int, token_digest: str | None) -> None:
        # Imported here because the driver imports this module too, and it doesn't need torch.
        from skinray.serving.api import build_api
        from skinray.serving.replica import ScoringService

        service = ScoringService(model_uri, results_uri, thread_count, require_gpu=bool(ray.get_gpu_ids()))
        self._api = build_api(service, token_digest)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api


def application(settings: ServeSettings) -> serve.Application:
    """Build the application for a Serve config file. Serve calls this through the file's `import_path`."""
    return build_application(settings, get_required_token_digest(get_serve_http_host()))


def build_application(settings: ServeSettings, token_digest: str | None) -> serve.Application:
    """Return the application for `settings`, sized for the connected cluster."""
    model_uri, results_uri = resolve_locations(settings)
    plan = plan_replicas(settings.max_replicas)
    # With two replicas, one can die or be replaced while the other serves.
    min_replicas = min(2, plan.count) if settings.min_replicas is None else settings.min_replicas
    if not 1 <= min_replicas <= plan.count:
        raise InputError(f"min_replicas must be between 1 and max_replicas ({plan.count}), not {min_replicas}")
    max_requests = _MAX_REQUESTS_PER_GPU_REPLICA if plan.gpus else _MAX_REQUESTS_PER_CPU_REPLICA
    # An update starts new replicas before it stops the old. If each reserves a whole GPU, no new one would fit.
    can_surge = plan.gpus == 0 or min_replicas == 1
    deployment = serve.deployment(
        ScoringReplica,
        name=DEPLOYMENT_NAME,
        ray_actor_options={"num_cpus": plan.cpus, "num_gpus": plan.gpus / 2 if plan.count == 1 else plan.gpus},
        autoscaling_config={
            "min_replicas": min_replicas,
            "max_replicas": plan.count,
            "target_ongoing_requests": max_requests // 4,
            "upscale_delay_s": 5,
            "look_back_period_s": 15,
        },
        max_ongoing_requests=max_requests,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        backpressure_config={"status_code": 503, "retry_after_s": RETRY_AFTER_SECONDS},
        max_surge_percent=50 if can_surge else 0,
        max_constructor_retry_count=3,
        # The controller notices a dead replica only at its next health check, and requests wait until then.
        health_check_period_s=2,
        # An access log would list the `uri` of every image.
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model_uri, results_uri, plan.threads, token_digest)


def plan_replicas(max_replicas: int | None) -> WorkerPlan:
    """Return the resources of each replica, and their maximum number. None means one per GPU, else one per core."""
    default_plan = plan_workers(None)
    if max_replicas and max_replicas > default_plan.count and is_autoscaler_enabled():
        return replace(default_plan, count=max_replicas)  # the autoscaler adds nodes when Serve adds replicas
    return plan_workers(max_replicas)


def resolve_locations(settings: ServeSettings) -> tuple[str, str]:
    """Return the absolute URIs of the model and of RESULTS, after checking the first and creating the second."""
    model_uri = storage.normalize_uri(settings.model)
    results_uri = storage.normalize_uri(settings.out)
    try:
        read_manifest(model_uri)
        ensure_results_directory(results_uri)
    except OSError as error:
        raise SkinrayError(f"the deployment did not start: {error}") from error
    return model_uri, results_uri
