"""Orders a sweep's trials, applies median pruning, and deletes the checkpoints that are no longer needed."""

import math
import time
from collections.abc import Iterator
from statistics import fmean, median

from skinray import storage
from skinray.config import Recipe
from skinray.training import compute_features_key, compute_stage1_key
from skinray.tuning.ranking import TrialRanking
from skinray.tuning.sampler import suggest_config
from skinray.tuning.sweep_config import MAX_TRIALS
from skinray.tuning.trial_store import TrialConfig, TrialKey, TrialRecord, TrialStore

MIN_SEEDS_FOR_PRUNING = 2
MIN_COMPLETED_CONFIGS_FOR_PRUNING = 3


class TrialScheduler:
    """Schedules the trials of the sweep in `store` that have no record yet."""

    def __init__(self, store: TrialStore) -> None:
        self.store = store
        self.sweep = store.sweep
        baselines = [
            TrialConfig(index=index, name=name, overrides=overrides, is_baseline=True)
            for index, (name, overrides) in enumerate(self.sweep.baselines.items())
        ]
        self.ranking = TrialRanking(self.sweep, store.read_configs() or baselines, store.read_trials())
        self.running_trials: dict[TrialKey, set[str]] = {}
        """For each running trial, the keys of the cache entries that it reads or computes."""
        self.filled_cache_keys: set[str] = set()
        self._deleted_config_indices: set[int] = set()
        self._deadline = time.monotonic() + 60 * (self.sweep.minutes or math.inf)
        store.write_configs(self.ranking.configs)
        self._prune_configs()

    def start_next_trial(self) -> TrialKey | None:
        """Mark the next trial as running and return its key, or None if no trial can start now.

        A trial waits while a running trial computes a cache entry that both need.
        """
        pending_cache_keys = set().union(*self.running_trials.values()) - self.filled_cache_keys
        for key in self._iter_candidates():
            recipe = self.build_recipe(key)
            cache_keys = {compute_features_key(recipe)}
            if recipe.stage2:
                cache_keys.add(compute_stage1_key(recipe))
            if not cache_keys & pending_cache_keys:
                self.running_trials[key] = cache_keys
                return key
        return None

    def finish_trial(self, trial: TrialRecord) -> None:
        """Add the outcome of the running `trial` to the ranking, and prune."""
        cache_keys = self.running_trials.pop(trial.key)
        if trial.status == "complete":
            self.filled_cache_keys |= cache_keys
        self.ranking.trials[trial.key] = trial
        self._prune_configs()

    def build_recipe(self, key: TrialKey) -> Recipe:
        """Return the recipe that trial `key` trains."""
        return self.sweep.build_recipe(self.ranking.configs[key.config_index].overrides, key.seed)

    def _get_running_config_indices(self) -> set[int]:
        return {key.config_index for key in self.running_trials}

    def _iter_candidates(self) -> Iterator[TrialKey]:
        """Yield the pending trials of idle configurations, then of a new one, then of running ones.

        A configuration thus runs one seed at a time while others are available, which lets pruning save its last seeds.
        """
        running_indices = self._get_running_config_indices()
        for config in self.ranking.configs:
            if config.index not in running_indices:
                yield from self._get_pending_trials(config)
        if new_config := self._add_config():
            yield from self._get_pending_trials(new_config)
        for config in self.ranking.configs:
            if config.index in running_indices:
                yield from self._get_pending_trials(config)

    def _get_pending_trials(self, config: TrialConfig) -> list[TrialKey]:
        """Return the trials of `config` that have yet to start. A pruned or failed configuration has none."""
        if config.is_pruned or self.ranking.find_failed_trial(config):
            return []
        keys = (TrialKey(config.index, seed) for seed in self.sweep.seeds)
        return [key for key in keys if key not in self.ranking.trials and key not in self.running_trials]

    def _add_config(self) -> TrialConfig | None:
        """Sample, store and return a new configuration, or return None if the budget or the space allows none."""
        configs = self.ranking.configs
        seed_count = len(self.sweep.seeds)
        pending_counts = [len(self._get_pending_trials(config)) for config in configs]
        planned_count = len(self.ranking.trials) + len(self.running_trials) + sum(pending_counts)
        is_over_budget = planned_count + seed_count > (self.sweep.trials or MAX_TRIALS)
        is_past_deadline = bool(configs) and time.monotonic() > self._deadline
        # While a configuration waits for a cache entry, further samples would queue up without seeing any score.
        has_unstarted_config = seed_count in pending_counts
        if is_over_budget or is_past_deadline or has_unstarted_config:
            return None
        overrides = suggest_config(self.ranking)
        if overrides is None:
            return None
        name = ", ".join(f"{key.removeprefix('model.')}={value}" for key, value in overrides.items())
        config = TrialConfig(index=len(configs), name=name or self.sweep.recipe, overrides=overrides)
        configs.append(config)
        self.store.write_configs(configs)
        return config

    def _prune_configs(self) -> None:
        """Prune idle configurations, and delete the checkpoints of finished ones that won't be tested or exported."""
        completed_configs = self.ranking.rank_configs()
        best_config = self.ranking.get_best_config()
        retained_indices = {config.index for config in completed_configs if config.is_baseline or config is best_config}
        skipped_indices = self._get_running_config_indices() | self._deleted_config_indices
        for config in self.ranking.configs:
            if config.index in skipped_indices:
                continue
            if self._get_pending_trials(config) and self._should_prune(config, completed_configs):
                config.is_pruned = True
                self.store.write_configs(self.ranking.configs)
            if config.index not in retained_indices and not self._get_pending_trials(config):
                storage.remove(self.store.get_checkpoint_uri(config.index))
                self._deleted_config_indices.add(config.index)

    def _should_prune(self, config: TrialConfig, completed_configs: list[TrialConfig]) -> bool:
        """Return whether the mean score of `config` is below the median of `completed_configs` on the same seeds."""
        if config.is_baseline or not self.sweep.stop_weak:
            return False
        seeds = list(self.ranking.get_scores_by_seed(config))
        if len(seeds) < MIN_SEEDS_FOR_PRUNING or len(completed_configs) < MIN_COMPLETED_CONFIGS_FOR_PRUNING:
            return False
        completed_scores = [
            fmean(scores[seed] for seed in seeds) for scores in map(self.ranking.get_scores_by_seed, completed_configs)
        ]
        return self.ranking.get_mean_score(config) < median(completed_scores)
