"""Samples the next configuration from a sweep's search space."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler, TPESampler

from skinray.storage import flatten_settings
from skinray.tuning.ranking import TrialRanking
from skinray.tuning.sweep_config import ConfigOverrides, SweepConfig

TPE_STARTUP_TRIALS = 4
MAX_SAMPLING_ATTEMPTS = 200


def suggest_config(ranking: TrialRanking) -> ConfigOverrides | None:
    """Return the overrides of a configuration that `ranking` doesn't hold yet, or None if the space is exhausted.

    The result is a function of `ranking` alone, so a resumed sweep needs no sampler state.
    """
    sweep = ranking.sweep
    if sweep.search == "grid" or not sweep.space:
        candidates = sweep.iter_grid()
    else:
        candidates = (_sample_overrides(ranking, attempt) for attempt in range(MAX_SAMPLING_ATTEMPTS))
    baseline_recipes = [sweep.build_recipe(overrides, seed=0) for overrides in sweep.baselines.values()]
    existing_overrides = {repr(config.overrides) for config in ranking.configs}
    for overrides in candidates:
        if repr(overrides) not in existing_overrides and sweep.build_recipe(overrides, seed=0) not in baseline_recipes:
            return overrides
    return None


def _sample_overrides(ranking: TrialRanking, attempt: int) -> ConfigOverrides:
    """Sample one point of the search space, seeded by `attempt` and the number of configurations in `ranking`."""
    sweep = ranking.sweep
    seed = len(ranking.configs) * MAX_SAMPLING_ATTEMPTS + attempt
    distributions = _build_distributions(sweep)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # In a small space TPE keeps returning its optimum, so attempts after the first sample at random.
    if sweep.search == "optuna" and attempt == 0:
        sampler = TPESampler(seed=seed, n_startup_trials=TPE_STARTUP_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for config in ranking.configs:
            if not config.is_baseline and ranking.get_scores_by_seed(config):
                params = {key: _encode_param(sweep, key, value) for key, value in config.overrides.items()}
                score = ranking.get_mean_score(config)
                study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=score))
    else:
        study = optuna.create_study(direction="maximize", sampler=RandomSampler(seed))
    params = study.ask(distributions).params
    return {key: _decode_param(sweep, key, params[key]) for key in sweep.space}


def _build_distributions(sweep: SweepConfig) -> dict[str, BaseDistribution]:
    """Return an Optuna distribution for each key in the search space of `sweep`.

    A range is discrete if the recipe's value for its key is an int, whatever the types of its bounds.
    """
    defaults = dict(flatten_settings(sweep.build_recipe({}, seed=0).model_dump()))
    distributions: dict[str, BaseDistribution] = {}
    for key, domain in sweep.space.items():
        if isinstance(domain, list):
            distributions[key] = CategoricalDistribution(range(len(domain)))
        elif isinstance(defaults[key], int):
            distributions[key] = IntDistribution(int(domain.low), int(domain.high), domain.log)
        else:
            distributions[key] = FloatDistribution(domain.low, domain.high, domain.log)
    return distributions


def _encode_param(sweep: SweepConfig, key: str, value: Any) -> Any:
    """Return the Optuna parameter for the recipe `value` of `key`: for a list of choices, its index."""
    domain = sweep.space[key]
    return domain.index(value) if isinstance(domain, list) else value


def _decode_param(sweep: SweepConfig, key: str, param: Any) -> Any:
    """Return the recipe value for the Optuna `param` of `key`. A float is rounded to three significant digits."""
    domain = sweep.space[key]
    if isinstance(domain, list):
        return domain[param]
    if isinstance(param, float):
        return min(max(float(f"{param:.3g}"), domain.low), domain.high)
    return param
