"""`tune` on real Ray."""

import logging
import os
import shutil
import signal
import subprocess
import time

import pandas as pd
import pytest
import ray
import torch
import yaml

from skinray import storage
from skinray.bundle import read_manifest
from skinray.cluster import WorkerPlan
from skinray.config import load_recipe
from skinray.errors import InputError, SkinrayError
from skinray.evaluation import evaluate_model
from skinray.training import train
from skinray.tuning import SweepConfig, tune
from skinray.tuning.trainable import run_trial
from skinray.tuning.trial_store import SWEEP_OUTPUT
from tests.support.directories import read_tree
from tests.support.programs import SKINRAY
from tests.support.recipes import build_tiny_overrides
from tests.support.waiting import wait_until


def make_tiny_sweep(**changes):
    return SweepConfig(recipe="blackbox", set=build_tiny_overrides("blackbox", **changes), seeds=[0])


def test_killed_sweep_resumes_and_its_best_trial_equals_train(cluster, lesions, skinray_cli, tmp_path):
    sweep_file = tmp_path / "sweep.yaml"
    sweep_directory = tmp_path / "sweep"
    fields = {
        "recipe": "causalproto",
        "set": build_tiny_overrides("causalproto", train__epochs=30),
        "seeds": [0, 1],
        "space": {"train.learning_rate": [1e30, 1e-2, 1e-7]},
        "baselines": {"linear": {"recipe": "blackbox"}},
    }
    sweep_file.write_text(yaml.safe_dump(fields))
    command = ["tune", sweep_file, "--data", lesions.uri, "--out", sweep_directory]
    with subprocess.Popen([SKINRAY, *command], start_new_session=True) as process:
        while not list(sweep_directory.glob("trials/*.json")):
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    # A record's text before its metrics includes the trial's duration, which a repeated trial would change.
    record_prefixes = {path: path.read_text().partition('"val"')[0] for path in sweep_directory.glob("trials/*.json")}

    resumed = skinray_cli(*command)
    assert resumed.returncode == 0, resumed.stderr
    assert all(path.read_text().startswith(prefix) for path, prefix in record_prefixes.items())
    assert not (sweep_directory / "_work").exists()
    trials = pd.read_parquet(sweep_directory / "trials.parquet")
    assert set(trials.loc[trials["train.learning_rate"] == 1e30, "status"]) == {"diverged"}
    tested_trials = trials.dropna(subset="test_auc")
    assert tested_trials["setting"].tolist() == 2 * ["linear"] + 2 * ["train.learning_rate=0.01"]

    best_recipe = load_recipe(str(sweep_directory / "best.yaml"))
    manifest = train(best_recipe, lesions.uri, tmp_path / "run")
    assert manifest.id == read_manifest(sweep_directory).id
    best_trial = tested_trials.query("setting != 'linear' and seed == @best_recipe.seed").iloc[0]
    test_metrics = evaluate_model(tmp_path / "run", lesions.uri, tmp_path / "eval")
    for name in ("accuracy", "balanced_accuracy", "auc"):
        assert best_trial[f"val_{name}"] == pytest.approx(manifest.metrics[name], abs=0.005)
        assert best_trial[f"test_{name}"] == pytest.approx(test_metrics[name], abs=0.005)


def test_tune_repeats_the_trials_if_all_failed(cluster, lesions, text_encoder, tmp_path):
    (tmp_path / "encoder").mkdir()
    sweep = SweepConfig(recipe="mica", set=build_tiny_overrides("mica", tmp_path / "encoder"), seeds=[0])
    with pytest.raises(SkinrayError, match=r"no configuration completed.*text_encoder"):
        tune(sweep, lesions.uri, tmp_path / "sweep")
    shutil.copytree(text_encoder, tmp_path / "encoder", dirs_exist_ok=True)
    assert tune(sweep, lesions.uri, tmp_path / "sweep").get_best_config()


def test_tune_accepts_corrected_settings_after_divergence_but_not_after_success(cluster, lesions, tmp_path):
    diverging_sweep = make_tiny_sweep(train__learning_rate=1e30)
    with pytest.raises(SkinrayError, match="no configuration completed"):
        tune(diverging_sweep, lesions.uri, tmp_path)
    assert pd.read_parquet(tmp_path / "trials.parquet")["status"].tolist() == ["diverged"]
    assert tune(make_tiny_sweep(), lesions.uri, tmp_path).get_best_config()
    tree_before = read_tree(tmp_path)
    with pytest.raises(InputError, match="other settings"):
        tune(diverging_sweep, lesions.uri, tmp_path)
    assert read_tree(tmp_path) == tree_before


def test_tune_logs_the_whole_traceback_of_a_crashed_trial(cluster, lesions, tmp_path, monkeypatch, caplog):
    # Ray pickles a local function by value, so this one replaces `run_trial` in the worker too.
    def crash_in_worker(*arguments):
        raise ValueError("injected fault")

    monkeypatch.setattr("skinray.tuning.searcher.run_trial", crash_in_worker)
    monkeypatch.setattr("skinray.tuning.searcher.MAX_TRIAL_RETRIES", 0)
    with pytest.raises(SkinrayError, match="no configuration completed all its seeds: ValueError: injected fault"):
        tune(make_tiny_sweep(), lesions.uri, tmp_path)
    (record,) = [record for record in caplog.records if record.name == "skinray.tuning.searcher"]
    assert record.levelno == logging.ERROR
    assert "in run_tune_trial" in record.getMessage()
    assert "in crash_in_worker" in record.getMessage()


def test_tune_on_a_locked_directory_is_refused_and_deletes_nothing(make_store, lesions, tmp_path):
    store = make_store(**make_tiny_sweep().model_dump())
    with storage.lock_output_directory(tmp_path, SWEEP_OUTPUT):
        store.initialize()
        storage.write_bytes(storage.join(store.get_checkpoint_uri(0, 0), "weights"), b"weights")
        tree_before = read_tree(tmp_path)
        with pytest.raises(InputError, match="another skinray command"):
            tune(store.sweep, lesions.uri, tmp_path)
        assert read_tree(tmp_path) == tree_before


def test_tune_refused_by_the_cluster_deletes_only_a_sweep_that_it_created(cluster, make_store, lesions, tmp_path):
    store = make_store(**make_tiny_sweep().model_dump() | {"workers": 10_000})
    with pytest.raises(InputError, match="cannot fit"):
        tune(store.sweep, lesions.uri, tmp_path)
    assert not list(tmp_path.iterdir())

    store.initialize()
    checkpoint_uri = storage.join(store.get_checkpoint_uri(0, 0), "weights")
    storage.write_bytes(checkpoint_uri, b"weights")
    with pytest.raises(InputError, match="cannot fit"):
        tune(store.sweep, lesions.uri, tmp_path)
    assert storage.exists(checkpoint_uri)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch can use no GPU")
def test_trial_that_reserved_an_unusable_gpu_fails_and_names_the_driver(make_store):
    store = make_store(**make_tiny_sweep().model_dump())
    run_trial(
        store, store.sweep.build_recipe({}, seed=0), 0, WorkerPlan(1, 1, gpus=0.25, threads=torch.get_num_threads())
    )
    (trial,) = store.read_trials()
    assert trial.status == "failed"
    assert "NVIDIA driver" in trial.error


def test_two_worker_trial_runs_on_s3_and_releases_its_resources(cluster, lesions, text_encoder, s3):
    sweep = SweepConfig(
        recipe="mica", set=build_tiny_overrides("mica", text_encoder), seeds=[3], workers=2, metric="concept_auc"
    )
    (trial,) = tune(sweep, lesions.uri, s3).trials.values()
    assert trial.status == "complete"
    assert trial.validation_metrics["concept_auc"] > 0.6
    assert trial.test_metrics["n"]
    assert read_manifest(s3).recipe.seed == 3
    assert "_work" not in storage.list_names(s3)
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], timeout_seconds=30)
