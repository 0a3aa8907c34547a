"""`skinray train`: trains a recipe on Ray, and writes a RUN."""

from collections.abc import Callable
from functools import partial

import torch

from skinray import storage
from skinray.bundle import Manifest, read_manifest
from skinray.cluster import connect_to_cluster, plan_workers
from skinray.config import Recipe
from skinray.datasets import Dataset
from skinray.devices import describe_device
from skinray.training.data.feature_cache import ShardStream
from skinray.training.distributed import DistributedContext
from skinray.training.export import export_bundle
from skinray.training.history import TrainingHistory, write_history
from skinray.training.label_space import build_label_space
from skinray.training.run_directory import RunDirectory, open_run_directory
from skinray.training.status import StatusFileCallback, TrainingStatus, poll_status
from skinray.training.trainer import Trainer
from skinray.training.workers import RayMetricsCallback, run_distributed


def train(
    recipe: Recipe,
    data: storage.Uri,
    out: storage.Uri,
    workers: int | None = None,
    on_status: Callable[[TrainingStatus], None] = lambda status: None,
) -> Manifest:
    """Train `recipe` on the dataset `data` in the run directory `out`, and return the model's manifest.

    An interrupted run resumes, and a finished one returns at once. `workers` defaults to one per GPU, or one on the
    CPU. `on_status` is called periodically from another thread.
    """
    recipe = recipe.model_copy(update={"cache": recipe.cache and storage.normalize_uri(recipe.cache)})
    dataset = Dataset.open(data)
    _, notes = build_label_space(recipe, dataset)
    with open_run_directory(out, recipe, dataset.summary.id) as run:
        if not run.is_finished():
            storage.remove(run.status_uri)
            with connect_to_cluster(), poll_status(run.status_uri, on_status):
                plan = plan_workers(workers, cpu_default=1)
                train_on_worker = partial(_train_and_export, recipe, dataset, run, notes)
                run_distributed(train_on_worker, dataset, plan, run.scratch_uri, recipe.model.kind)
        storage.remove(run.scratch_uri)
        return read_manifest(run.bundle_uri)


def _train_and_export(
    recipe: Recipe,
    dataset: Dataset,
    run: RunDirectory,
    notes: list[str],
    distributed: DistributedContext,
    shard_stream: ShardStream,
) -> None:
    status = StatusFileCallback(run.status_uri)
    if distributed.is_main_process:
        status.add_message(f"Device: {describe_device(distributed.device)}; workers: {distributed.world_size}")
    callbacks = [status, RayMetricsCallback(storage.get_name(run.uri))]
    cache_uri = recipe.cache or run.default_cache_uri
    result = Trainer(recipe, dataset, distributed, cache_uri, run.checkpoint_uri, callbacks).fit(shard_stream)
    if distributed.is_main_process:
        status.on_progress("export", 0)
        # The other workers have finished, so their cores are free.
        thread_count = torch.get_num_threads() * distributed.world_size
        torch.set_num_threads(min(thread_count, torch.multiprocessing.cpu_count()))
        write_history(run.uri, TrainingHistory(result.history, result.best_epoch))
        export_bundle(result.model, recipe, dataset, notes + result.notes, run.bundle_uri)
