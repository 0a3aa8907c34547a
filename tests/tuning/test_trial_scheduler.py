"""Which trials run and which configuration wins, with simulated scores."""

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from skinray import storage
from skinray.training import compute_features_key
from skinray.tuning.summary import build_summary_table
from skinray.tuning.sweep_config import SweepConfig
from skinray.tuning.trial_scheduler import TrialScheduler
from skinray.tuning.trial_store import TrialStore
from tests.support.sweeps import simulate_sweep

BETA_SPACE = {"model.beta": [0.1, 0.2, 0.3, 0.4, 0.6, 0.7]}


def test_ranking_uses_the_mean_score_and_only_the_best_checkpoints_remain(make_store):
    scores = {0.1: [0.99, 0.5, 0.5], 0.2: [0.7, 0.7, 0.7], 0.3: [0.99, 0.99, None]}
    store = make_store(space={"model.beta": list(scores)}, seeds=[0, 1, 2])
    ranking, _ = simulate_sweep(store, lambda recipe: scores[recipe.model.beta][recipe.seed])
    assert [config.overrides["model.beta"] for config in ranking.rank_configs()] == [0.2, 0.1]
    assert list(build_summary_table(ranking)["status"]) == ["winner", "complete", "failed"]
    checkpoint_names = storage.list_names(storage.get_parent(store.get_checkpoint_uri(0)))
    assert checkpoint_names == [str(ranking.get_best_config().index)]


def test_median_pruning_stops_a_sampled_config_but_not_a_baseline(make_store):
    store = make_store(space=BETA_SPACE, baselines={"worst": {"model.beta": 9}})
    ranking, started_keys = simulate_sweep(store, lambda recipe: 1 / (1 + recipe.model.beta))
    assert [len(ranking.get_finished_trials(config)) for config in ranking.configs] == [5, 5, 5, 2, 2, 2, 2]
    assert len(started_keys) == 23
    assert ranking.get_best_config().overrides == {"model.beta": 0.1}


@settings(max_examples=15)
@given(st.sampled_from(["grid", "random", "optuna"]), st.integers(1, 3), st.integers(1, 11), st.integers(12, 14))
def test_resumed_scheduler_keeps_the_budget_and_repeats_no_finished_trial(
    lesions, tmp_path_factory, search, concurrency, max_started, budget
):
    fields = {"space": BETA_SPACE, "search": search, "seeds": [0, 1, 2], "trials": budget, "stop_weak": False}
    store = TrialStore(str(tmp_path_factory.mktemp("sweep")), SweepConfig(recipe="causalproto", **fields), lesions)
    killed_ranking, _ = simulate_sweep(store, lambda recipe: recipe.model.beta, concurrency, max_started)
    resumed_ranking, started_keys = simulate_sweep(store, lambda recipe: recipe.model.beta, concurrency)
    assert not killed_ranking.trials.keys() & set(started_keys)
    assert len(resumed_ranking.trials) == 12
    assert len({config.name for config in resumed_ranking.rank_configs()}) == 4


def test_optuna_sampler_converges_and_keeps_integer_keys_integer(make_store):
    space = {"model.beta": {"low": 0.001, "high": 1000, "log": True}, "model.dictionary_size": {"low": 2, "high": 9}}
    store = make_store(space=space, search="optuna", seeds=[0], trials=30)
    ranking, _ = simulate_sweep(store, lambda recipe: -recipe.model.beta)
    betas = pd.Series([config.overrides["model.beta"] for config in ranking.configs])
    assert betas[10:].median() < 0.05
    assert {type(config.overrides["model.dictionary_size"]) for config in ranking.configs} == {int}


def test_scheduler_past_its_deadline_finishes_started_configs_and_samples_no_more(make_store):
    ranking, started_keys = simulate_sweep(make_store(space=BETA_SPACE, minutes=1e-9), lambda recipe: 0.5)
    assert len(ranking.rank_configs()) == 1
    assert len(started_keys) == 5


def test_scheduler_runs_one_trial_at_a_time_for_each_stage_1(make_store):
    store = make_store(recipe="mica", space={"model.beta": [0.5, 2]}, seeds=[0, 1])
    scheduler = TrialScheduler(store)
    scheduler.filled_cache_keys.add(compute_features_key(store.sweep.build_recipe({}, seed=0)))
    assert sorted(key.seed for key in iter(scheduler.start_next_trial, None)) == [0, 1]
