"""Runs a function on Ray Train's DDP workers, with Ray Data streaming the dataset's shards to them."""

import uuid
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

import ray.train
import torch
from ray import cloudpickle
from ray.train.torch import get_device

from skinray import storage
from skinray.cluster import TrainingMetrics, WorkerPlan, create_torch_trainer
from skinray.datasets import Dataset
from skinray.devices import select_device
from skinray.errors import InputError, SkinrayError, WorkerError, wrap_worker_error
from skinray.training.callbacks import TrainerCallback
from skinray.training.data.feature_cache import CACHED_SPLITS, ShardStream
from skinray.training.data.ray_dataset import (
    DATASET_NAME,
    UnevenSplitDataConfig,
    build_shard_dataset,
    iter_worker_shards,
)
from skinray.training.distributed import DistributedContext
from skinray.training.history import EpochResult
from skinray.training.ray_backend import NodeAddressTorchConfig

T = TypeVar("T")

MAX_RESTARTS = 3


class RayMetricsCallback(TrainerCallback):
    """Exports each epoch's loss and throughput as Ray metrics, tagged with `run_name`."""

    def __init__(self, run_name: str) -> None:
        self._metrics = TrainingMetrics(run_name)

    def on_epoch_end(self, result: EpochResult) -> None:
        self._metrics.record_epoch(result.stage, result.total_loss, result.images_per_second)


class _WorkerConfig(TypedDict):
    pickled_function: bytes  # unpickling it would cost Ray's controller seconds of imports
    thread_count: int
    required_uris: list[str]


def run_distributed(
    function: Callable[[DistributedContext, ShardStream], T],
    dataset: Dataset,
    plan: WorkerPlan,
    scratch_uri: str,
    name: str,
) -> T:
    """Run `function` on the workers of `plan`, and return its result on the main process.

    If a worker dies or raises an unexpected exception, all restart, up to `MAX_RESTARTS` times. A `SkinrayError` is
    raised at once. Ray Train's files go under `scratch_uri`, in a directory whose name starts with `name`.
    """
    run_name = f"{name}-{uuid.uuid4().hex[:8]}"
    marker_uri = storage.join(scratch_uri, run_name, "visible")
    storage.write_bytes(marker_uri, b"")
    shard_uris = [uri for split in CACHED_SPLITS for uri in dataset.get_shard_uris(split)]
    filesystem, scratch_path = storage.get_arrow_filesystem(scratch_uri)
    trainer = create_torch_trainer(
        _run_worker,
        train_loop_config=_WorkerConfig(
            pickled_function=cloudpickle.dumps(function),  # type: ignore[no-untyped-call]
            thread_count=plan.threads,
            required_uris=[marker_uri, shard_uris[0]],
        ),
        torch_config=NodeAddressTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=plan.count, use_gpu=plan.gpus > 0, resources_per_worker={"CPU": plan.cpus}
        ),
        run_config=ray.train.RunConfig(
            name=run_name,
            storage_path=scratch_path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(max_failures=MAX_RESTARTS),
        ),
        datasets={DATASET_NAME: build_shard_dataset(shard_uris, plan.count)},
        dataset_config=UnevenSplitDataConfig(),
    )
    try:
        result: T | SkinrayError = trainer.fit().return_value  # type: ignore[attr-defined]
    except ray.train.TrainingFailedError as error:
        raise _convert_training_failure(error) from None
    if isinstance(result, SkinrayError):
        raise result
    return result


def _convert_training_failure(error: Exception) -> SkinrayError:
    """Return the error to report after the last restart, with the whole traceback of each worker that raised."""
    summary = f"training failed {MAX_RESTARTS + 1} times, and the same command resumes it"
    failures = getattr(error, "worker_failures", {}).values()  # Ray's own message truncates each to 1,000 characters
    worker_errors = [failure for failure in failures if isinstance(failure, WorkerError)]
    if not worker_errors:
        return wrap_worker_error(f"{summary}: Ray stopped it", error)
    converted = WorkerError(f"{summary}: {worker_errors[0]}")
    converted.worker_traceback = "\n".join(worker_error.worker_traceback for worker_error in worker_errors)
    converted.add_note(converted.worker_traceback)
    return converted


def _run_worker(config: _WorkerConfig) -> Any:
    torch.set_num_threads(config["thread_count"])
    distributed = DistributedContext.from_process_group(get_device())
    try:
        _check_workers(distributed, config["required_uris"])
        return cloudpickle.loads(config["pickled_function"])(distributed, iter_worker_shards())
    except SkinrayError as error:
        # Returned and not raised, since a restart would fail in the same way.
        return error
    except Exception as error:
        raise wrap_worker_error(f"rank {distributed.rank} failed", error) from error


def _check_workers(distributed: DistributedContext, required_uris: list[str]) -> None:
    """Raise the same `InputError` on every rank if any cannot use its GPU or read `required_uris`."""
    local_error = None
    try:
        select_device(require_gpu=distributed.device.type == "cuda")
        storage.require_visible(*required_uris)
    except InputError as error:
        local_error = error
    for rank_error in distributed.all_gather_object(local_error):
        if rank_error:
            raise rank_error
