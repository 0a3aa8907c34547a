"""Runs the trials of a TrialScheduler on Ray Tune."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from skinray import storage
from skinray.cluster import WorkerPlan, override_environment
from skinray.config import Recipe
from skinray.tuning.trainable import run_trial
from skinray.tuning.trial_scheduler import TrialScheduler
from skinray.tuning.trial_store import TrialConfig, TrialKey, TrialRecord

MAX_TRIAL_RETRIES = 2
MIN_TRIAL_CPUS = 0.01  # Tune rejects a trial that reserves no resources

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # their files would duplicate the trial store
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with it, `fit` returns normally after an interrupt
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",  # TrialCompletionCallback logs them
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even with verbose=0
}
_TRACEBACK_KEY = "worker_traceback"

logger = logging.getLogger(__name__)

TrialCallback = Callable[[TrialConfig, TrialRecord], None]


class SeededSearcher(Searcher):
    """Suggests the trials of `scheduler`. Tune's own searchers would optimise the seed and pickle their state."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's Tune config, None to be asked again later, or FINISHED."""
        key = self._scheduler.start_next_trial()
        if key is None:
            return None if self._scheduler.running_trials else Searcher.FINISHED
        return {"config_index": key.config_index, "recipe": self._scheduler.build_recipe(key).model_dump()}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing. TrialCompletionCallback updates the scheduler, because a searcher gets no traceback."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing, because the trial store holds all state."""


class TrialCompletionCallback(tune.Callback):
    """Logs the tracebacks of each finished trial, and passes its record to `scheduler` and `on_trial_end`."""

    def __init__(self, scheduler: TrialScheduler, on_trial_end: TrialCallback) -> None:
        self._scheduler = scheduler
        self._on_trial_end = on_trial_end

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        key = _get_trial_key(trial)
        config = self._scheduler.ranking.configs[key.config_index]
        # Trial.get_error reads the copy in the experiment's storage, which Tune has not uploaded yet.
        traceback = Path(trial.error_file).read_text() if trial.error_file else ""
        traceback = (traceback + trial.last_result.get(_TRACEBACK_KEY, "")).strip()
        if traceback:
            logger.error("The trial of %s with seed %d raised an exception:\n%s", config.name, key.seed, traceback)
        record = self._scheduler.store.read_trial(key)
        if record is None:
            error = traceback.splitlines()[-1] if traceback else "the trial's worker died"
            record = TrialRecord(config_index=key.config_index, seed=key.seed, status="failed", error=error)
            self._scheduler.store.write_trial(record)
        self._scheduler.finish_trial(record)
        self._on_trial_end(config, record)

    on_trial_error = on_trial_complete


def run_trials(scheduler: TrialScheduler, plan: WorkerPlan, concurrency: int, on_trial_end: TrialCallback) -> None:
    """Run all trials of `scheduler`, up to `concurrency` at a time, each with the workers in `plan`."""
    store = scheduler.store

    def run_tune_trial(tune_config: dict[str, Any]) -> dict[str, str] | None:
        traceback = run_trial(store, Recipe(**tune_config["recipe"]), tune_config["config_index"], plan)
        return {_TRACEBACK_KEY: traceback} if traceback else None

    # With several workers, Ray Train reserves their resources outside the trial's own.
    resources = {"cpu": MIN_TRIAL_CPUS}
    if plan.count == 1:
        resources = {"cpu": max(plan.cpus, MIN_TRIAL_CPUS), "gpu": plan.gpus}
    filesystem, storage_path = storage.get_arrow_filesystem(store.scratch_uri)
    # This logger would warn, for every trial, that the files of the disabled callback loggers are missing.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    with override_environment(_TUNE_ENVIRONMENT):
        tuner = tune.Tuner(
            tune.with_resources(run_tune_trial, resources),
            tune_config=tune.TuneConfig(
                search_alg=SeededSearcher(scheduler),
                num_samples=-1,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                trial_name_creator=lambda trial: "config-{}-seed-{}".format(*_get_trial_key(trial)),
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=f"sweep-{uuid.uuid4().hex[:8]}",
                storage_path=storage_path,
                storage_filesystem=filesystem,
                failure_config=tune.FailureConfig(max_failures=MAX_TRIAL_RETRIES),
                callbacks=[TrialCompletionCallback(scheduler, on_trial_end)],
                verbose=0,
            ),
        )
        tuner.fit()


def _get_trial_key(trial: Trial) -> TrialKey:
    return TrialKey(trial.config["config_index"], trial.config["recipe"]["seed"])
