"""Ranks a sweep's configurations by their mean validation score over the same seeds."""

from statistics import fmean

from skinray.tuning.sweep_config import SweepConfig
from skinray.tuning.trial_store import TrialConfig, TrialKey, TrialRecord


class TrialRanking:
    """The `configs` of `sweep` and their finished `trials`."""

    def __init__(self, sweep: SweepConfig, configs: list[TrialConfig], trials: list[TrialRecord]) -> None:
        self.sweep = sweep
        self.configs = configs
        self.trials = {trial.key: trial for trial in trials}

    def get_finished_trials(self, config: TrialConfig) -> list[TrialRecord]:
        """Return the trials of `config` that have finished with any status, in the order of the sweep's seeds."""
        keys = (TrialKey(config.index, seed) for seed in self.sweep.seeds)
        return [self.trials[key] for key in keys if key in self.trials]

    def get_scores_by_seed(self, config: TrialConfig) -> dict[int, float]:
        """Return the validation value of the sweep's metric for each seed of `config` that has one."""
        return {
            trial.seed: score
            for trial in self.get_finished_trials(config)
            if (score := trial.validation_metrics.get(self.sweep.metric)) is not None
        }

    def get_mean_score(self, config: TrialConfig) -> float:
        return fmean(self.get_scores_by_seed(config).values())

    def find_failed_trial(self, config: TrialConfig) -> TrialRecord | None:
        """Return the first trial of `config` that failed or diverged, if any."""
        return next((trial for trial in self.get_finished_trials(config) if trial.status != "complete"), None)

    def rank_configs(self) -> list[TrialConfig]:
        """Return the configurations that have a score for every seed, by descending mean score."""
        completed = [config for config in self.configs if len(self.get_scores_by_seed(config)) == len(self.sweep.seeds)]
        return sorted(completed, key=self.get_mean_score, reverse=True)

    def get_best_config(self) -> TrialConfig | None:
        """Return the top-ranked configuration of the sweep's own recipe, if any.

        A baseline of another recipe is only a point of comparison.
        """
        recipe = self.sweep.recipe
        return next(
            (config for config in self.rank_configs() if config.overrides.get("recipe", recipe) == recipe), None
        )

    def get_best_trial(self, config: TrialConfig) -> TrialRecord:
        """Return the trial of `config` with the highest validation score."""
        scores = self.get_scores_by_seed(config)
        return self.trials[TrialKey(config.index, max(scores, key=scores.__getitem__))]
