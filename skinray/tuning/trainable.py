"""The functions that a sweep runs on Ray workers: feature caching, training, testing and export."""

import time
from collections.abc import Sequence
from functools import partial

import torch

from skinray import storage
from skinray.bundle import RUN_BUNDLE_DIRECTORY
from skinray.cluster import WorkerPlan
from skinray.config import Recipe
from skinray.datasets import read_shard_images
from skinray.devices import select_device
from skinray.errors import SkinrayError, WorkerError
from skinray.metrics import compute_metrics
from skinray.training import (
    DistributedContext,
    DivergenceError,
    EpochResult,
    RayMetricsCallback,
    ShardStream,
    Trainer,
    build_label_space,
    export_bundle,
    run_distributed,
)
from skinray.tuning.trial_store import TrialKey, TrialRecord, TrialStatus, TrialStore


def initialize_worker(plan: WorkerPlan) -> torch.device:
    """Set the thread count of `plan` and return the worker's device. Raise InputError if its GPU is unusable."""
    torch.set_num_threads(plan.threads)
    return select_device(require_gpu=plan.gpus > 0)


def cache_features(
    store: TrialStore,
    recipe: Recipe,
    splits: Sequence[str],
    partition_index: int,
    partition_count: int,
    device: torch.device,
) -> None:
    """Cache the features of `recipe` for one of `partition_count` equal partitions of the shards of `splits`."""
    shard_uris = [uri for split in splits for uri in store.dataset.get_shard_uris(split)]
    stream = ((uri, read_shard_images(uri)) for uri in shard_uris[partition_index::partition_count])
    _build_trainer(store, recipe, device).fill_feature_cache(splits, stream)


def run_trial(store: TrialStore, recipe: Recipe, config_index: int, plan: WorkerPlan) -> str | None:
    """Train `recipe` and store the trial's record. Return the traceback of a distributed worker that failed, if any.

    The trial writes its own record, so that it is not repeated if the driver dies first. An unexpected exception in
    this process propagates, and Tune retries the trial.
    """
    key = TrialKey(config_index, recipe.seed)
    if store.read_trial(key):
        return None
    start_time = time.monotonic()
    fit_function = partial(_fit_trial, store, recipe, key)
    worker_traceback = None
    try:
        if plan.count == 1:
            best_epoch = fit_function(DistributedContext(initialize_worker(plan)), None)
        else:
            name = f"trial-{config_index}-{recipe.seed}"
            best_epoch = run_distributed(fit_function, store.dataset, plan, store.scratch_uri, name)
    except SkinrayError as error:
        status: TrialStatus = "diverged" if isinstance(error, DivergenceError) else "failed"
        record = TrialRecord(config_index=config_index, seed=recipe.seed, status=status, error=str(error))
        worker_traceback = error.worker_traceback if isinstance(error, WorkerError) else None
    else:
        record = TrialRecord(
            config_index=config_index,
            seed=recipe.seed,
            status="complete",
            best_epoch=best_epoch.epoch,
            validation_metrics=best_epoch.validation_metrics,
        )
    record.seconds = time.monotonic() - start_time
    store.write_trial(record)
    return worker_traceback


def evaluate_trial(
    store: TrialStore, recipe: Recipe, trial: TrialRecord, test_indices: list[int], device: torch.device
) -> None:
    """Add the metrics on the rows `test_indices` of the test split to the stored record of `trial`."""
    trainer = _build_trainer(store, recipe, device)
    model, _ = trainer.load_result(_get_weights_uri(store, trial.key))
    output, targets = trainer.encode_split(model, "test")
    indices = torch.tensor(test_indices)
    trial.test_metrics = compute_metrics(model, output.select_rows(indices), targets.select_rows(indices))
    store.write_trial(trial)


def export_trial(store: TrialStore, recipe: Recipe, key: TrialKey, device: torch.device) -> None:
    """Export the model of trial `key` as the sweep's bundle."""
    _, label_notes = build_label_space(recipe, store.dataset)
    model, training_notes = _build_trainer(store, recipe, device).load_result(_get_weights_uri(store, key))
    bundle_uri = storage.join(store.uri, RUN_BUNDLE_DIRECTORY)
    export_bundle(model, recipe, store.dataset, label_notes + training_notes, bundle_uri)


def _build_trainer(store: TrialStore, recipe: Recipe, device: torch.device) -> Trainer:
    return Trainer(recipe, store.dataset, DistributedContext(device), store.cache_uri)


def _get_weights_uri(store: TrialStore, key: TrialKey) -> str:
    return storage.join(store.get_checkpoint_uri(*key), "learned.safetensors")


def _fit_trial(
    store: TrialStore, recipe: Recipe, key: TrialKey, distributed: DistributedContext, shard_stream: ShardStream | None
) -> EpochResult:
    """Train trial `key` on this rank and return its best epoch. The final weights replace its epoch checkpoints."""
    checkpoint_uri = storage.join(store.get_checkpoint_uri(*key), "epochs")
    callback = RayMetricsCallback(f"{storage.get_name(store.uri)}, setting {key.config_index}, seed {key.seed}")
    trainer = Trainer(recipe, store.dataset, distributed, store.cache_uri, checkpoint_uri, [callback])
    result = trainer.fit(shard_stream)
    if distributed.is_main_process:
        trainer.save_result(result, _get_weights_uri(store, key))
        storage.remove(checkpoint_uri)
    return result.best_epoch
