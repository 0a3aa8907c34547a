"""The entry point of `skinray tune`: runs a sweep's trials, then tests and exports the best configuration."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import ray

from skinray import storage
from skinray.bundle import build_training_image_table
from skinray.cluster import WorkerPlan, connect_to_cluster, plan_workers, wait_for_resources
from skinray.config import Recipe
from skinray.datasets import Dataset
from skinray.errors import InputError, SkinrayError, wrap_worker_error
from skinray.evaluation import find_overlap
from skinray.training import CACHED_SPLITS, build_label_space, compute_features_key
from skinray.tuning import trainable
from skinray.tuning.ranking import TrialRanking
from skinray.tuning.searcher import TrialCallback, run_trials
from skinray.tuning.summary import SUMMARY_MARKDOWN_FILE, write_summary_files, write_trials_table
from skinray.tuning.sweep_config import SweepConfig
from skinray.tuning.trial_scheduler import TrialScheduler
from skinray.tuning.trial_store import SWEEP_FILE, SWEEP_OUTPUT, TrialConfig, TrialStore

_FROZEN_BACKBONE_TRIALS_PER_GPU = 4


def tune(
    sweep: SweepConfig, data: storage.Uri, out: storage.Uri, on_trial_end: TrialCallback = lambda config, trial: None
) -> TrialRanking:
    """Run or resume `sweep` on the dataset `data` in the directory `out`, and return its ranking.

    `on_trial_end` is called for each trial that finishes during this call. A finished sweep is not run again.
    """
    dataset = Dataset.open(data)
    build_label_space(sweep.build_recipe({}, seed=0), dataset)  # raises InputError if the model can't use the dataset
    with storage.lock_output_directory(out, SWEEP_OUTPUT) as output_uri:
        store = TrialStore(output_uri, sweep, dataset)
        is_new = store.initialize()
        if not storage.exists(storage.join(output_uri, SUMMARY_MARKDOWN_FILE)):
            try:
                with connect_to_cluster():
                    _run_sweep(store, on_trial_end)
            except InputError:
                if is_new and not store.read_trials():
                    store.delete_sweep()
                raise
        storage.remove(store.scratch_uri)
        return TrialRanking(sweep, store.read_configs(), store.read_trials())


def plan_trials(sweep: SweepConfig) -> tuple[WorkerPlan, int]:
    """Return the workers of one trial of `sweep`, and the number of concurrent trials, for the connected cluster."""
    recipe = sweep.build_recipe({}, seed=0)
    has_frozen_backbone = recipe.model.tuned_stages == 0 and recipe.stage2 is None
    max_trials_per_gpu = _FROZEN_BACKBONE_TRIALS_PER_GPU if has_frozen_backbone and sweep.workers == 1 else 1
    single_trial_plan = plan_workers(sweep.workers)
    if single_trial_plan.gpus and sweep.concurrency:
        wait_for_resources("GPU", math.ceil(sweep.concurrency * sweep.workers / max_trials_per_gpu))
    cluster_plan = plan_workers(None)
    if cluster_plan.gpus:
        concurrency = sweep.concurrency or max(1, max_trials_per_gpu * cluster_plan.count // sweep.workers)
        trials_per_gpu = math.ceil(concurrency / cluster_plan.count) if sweep.workers == 1 else 1
        return replace(cluster_plan.split_gpus(trials_per_gpu), count=sweep.workers), concurrency
    # A backbone's gradients depend on the thread count, so a trial that trains one gets as many threads as `train`.
    thread_count = 1 if has_frozen_backbone else single_trial_plan.threads
    concurrency = sweep.concurrency or max(1, cluster_plan.count // (sweep.workers * thread_count))
    return replace(plan_workers(sweep.workers * concurrency), count=sweep.workers), concurrency


def _run_sweep(store: TrialStore, on_trial_end: TrialCallback) -> None:
    """Run the unfinished trials in `store`, select the best configuration, and write the sweep's output."""
    sweep = store.sweep
    scheduler = TrialScheduler(store)
    plan, concurrency = plan_trials(sweep)
    initial_recipes = [sweep.build_recipe(overrides, sweep.seeds[0]) for overrides in [{}, *sweep.baselines.values()]]
    _cache_features(store, initial_recipes, CACHED_SPLITS)
    scheduler.filled_cache_keys |= {compute_features_key(recipe) for recipe in initial_recipes}
    run_trials(scheduler, plan, concurrency, on_trial_end)
    if scheduler.running_trials or scheduler.start_next_trial():
        raise SkinrayError("the sweep was interrupted: the same command resumes it")

    ranking = scheduler.ranking
    best_config = ranking.get_best_config()
    if best_config is None:
        _fail_sweep(store, ranking)
    # Test data is read only after model selection.
    if store.dataset.count_rows("test"):
        _evaluate_on_test_split(scheduler, best_config)
    best_trial = ranking.get_best_trial(best_config)
    best_recipe = scheduler.build_recipe(best_trial.key)
    _run_remote_tasks(store, plan_workers(1), [partial(trainable.export_trial, store, best_recipe, best_trial.key)])
    write_summary_files(store, TrialRanking(sweep, ranking.configs, store.read_trials()), best_recipe)


def _fail_sweep(store: TrialStore, ranking: TrialRanking) -> NoReturn:
    """Raise SkinrayError for a sweep with no best configuration, after deleting the records of its failed trials.

    The cause may be external, such as a failed download, so the same command runs those trials again.
    """
    write_trials_table(store.uri, ranking)
    failed_trials = [trial for trial in ranking.trials.values() if trial.error]
    for trial in failed_trials:
        store.delete_trial(trial.key)
    if len(failed_trials) == len(ranking.trials):
        store.mark_as_failed()
    cause = failed_trials[0].error if failed_trials else f"{store.sweep.metric} is undefined on the validation split"
    raise SkinrayError(f"no configuration completed all its seeds: {cause}")


def _evaluate_on_test_split(scheduler: TrialScheduler, best_config: TrialConfig) -> None:
    """Store test metrics for the trials of `best_config` and of the ranked baselines that have none yet.

    As in `skinray evaluate`, test images that overlap with the training or validation data are excluded.
    """
    store = scheduler.store
    ranking = scheduler.ranking
    overlap = find_overlap(store.dataset, "test", build_training_image_table(store.dataset))
    test_indices = np.flatnonzero(~overlap.is_excluded).tolist()
    if not test_indices:
        return
    configs = [config for config in ranking.rank_configs() if config.is_baseline or config is best_config]
    trials = [
        trial for config in configs for trial in ranking.get_finished_trials(config) if trial.test_metrics is None
    ]
    recipes = [scheduler.build_recipe(trial.key) for trial in trials]
    _cache_features(store, recipes, ["test"])
    tasks = [
        partial(trainable.evaluate_trial, store, recipe, trial, test_indices)
        for recipe, trial in zip(recipes, trials, strict=True)
    ]
    _run_remote_tasks(store, plan_workers(None), tasks)


def _cache_features(store: TrialStore, recipes: list[Recipe], splits: Sequence[str]) -> None:
    """Fill the feature cache of `splits` once for each distinct backbone of `recipes`, on all workers."""
    plan = plan_workers(None)
    recipes_by_key = {compute_features_key(recipe): recipe for recipe in recipes}
    tasks = [
        partial(trainable.cache_features, store, recipe, splits, partition_index, plan.count)
        for recipe in recipes_by_key.values()
        for partition_index in range(plan.count)
    ]
    _run_remote_tasks(store, plan, tasks)


def _run_remote_tasks(store: TrialStore, plan: WorkerPlan, tasks: Iterable["partial[None]"]) -> None:
    """Run each of `tasks` as a Ray task, at most `plan.count` at a time. Each is called with its worker's device."""

    def run_task(task: "partial[None]") -> None:
        storage.require_visible(storage.join(store.uri, SWEEP_FILE), store.dataset.get_shard_uris()[0])
        task(device=trainable.initialize_worker(plan))

    remote_function = ray.remote(num_cpus=plan.cpus, num_gpus=plan.gpus)(run_task)
    pending_refs: list[Any] = []
    try:
        for task in tasks:
            if len(pending_refs) == plan.count:
                finished_refs, pending_refs = ray.wait(pending_refs)
                ray.get(finished_refs)
            pending_refs.append(remote_function.options(name=task.func.__name__).remote(task))
        ray.get(pending_refs)
    except ray.exceptions.RayError as error:
        # A task that outlived the lock could write to a directory that has been cleaned up.
        for ref in pending_refs:
            ray.cancel(ref, force=True)
        raise wrap_worker_error("a sweep worker failed", error) from None
