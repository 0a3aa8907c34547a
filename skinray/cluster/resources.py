"""Sizing workers from the cluster's CPUs and GPUs."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skinray.cluster.autoscaling import wait_for_resources
from skinray.errors import InputError

_MAX_WORKERS_PER_CORE = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerPlan:
    """The number of workers, the CPUs and GPUs that each reserves from Ray, and each one's compute threads."""

    count: int
    cpus: float
    gpus: float
    threads: int

    def split_gpus(self, workers_per_gpu: int) -> "WorkerPlan":
        """Return a plan for the same GPUs and cores, with `workers_per_gpu` workers on each GPU."""
        return WorkerPlan(
            count=self.count * workers_per_gpu,
            cpus=math.floor(100 * min(self.cpus, 1) / workers_per_gpu) / 100,
            gpus=math.floor(100 * min(self.gpus, 1) / workers_per_gpu) / 100,
            threads=max(1, self.threads // workers_per_gpu),
        )


def plan_workers(requested_count: int | None, cpu_default: int | None = None) -> WorkerPlan:
    """Return a plan for `requested_count` workers on the connected cluster, after waiting for the autoscaler.

    The default is one worker per GPU. Without GPUs it is `cpu_default` workers, or one per core if that is None.
    """
    import ray

    # The cluster may consist of its head, and only the first worker node shows whether nodes have GPUs.
    wait_for_resources("CPU", 1)
    wait_for_resources("GPU" if "GPU" in ray.cluster_resources() else "CPU", requested_count or 0)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    plan = compute_worker_plan(nodes, requested_count, cpu_default)
    logger.debug("Planned %s on %d node(s)", plan, len(nodes))
    return plan


def compute_worker_plan(
    nodes: Sequence[Mapping[str, float]], requested_count: int | None, cpu_default: int | None
) -> WorkerPlan:
    """Return the plan of `plan_workers` for `nodes`, each a mapping from resource name to amount."""
    has_gpus = any(node.get("GPU", 0) >= 1 for node in nodes)
    resource = "GPU" if has_gpus else "CPU"
    worker_nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    resource_count = int(sum(node[resource] for node in worker_nodes))
    max_count = resource_count * (1 if has_gpus else _MAX_WORKERS_PER_CORE)
    if requested_count is not None:
        count = requested_count
    elif has_gpus or cpu_default is None:
        count = max(resource_count, 1)
    else:
        count = min(cpu_default, max(max_count, 1))
    if count < 1:
        raise InputError(f"the number of workers must be at least 1, not {count}")
    if count > max_count:
        raise InputError(
            f"the Ray cluster cannot fit {count} workers: with {resource_count} {resource}s the maximum is {max_count}"
        )

    core_count = sum(node.get("CPU", 0) for node in worker_nodes)
    cores_per_worker = min(core_count / count, min(node.get("CPU", 0) for node in worker_nodes))
    # Half of each worker's cores, and at least one whole core, stay unreserved, or Ray Data's read tasks would starve.
    cpus = max(0, min(cores_per_worker / 2, (core_count - 1) / count))
    return WorkerPlan(
        count=count,
        cpus=math.floor(cpus) if cpus > 1 else math.floor(cpus * 100) / 100,  # Ray rejects fractions above 1
        gpus=1 if has_gpus else 0,
        threads=max(1, int(cores_per_worker)),
    )
