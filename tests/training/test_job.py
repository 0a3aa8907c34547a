"""`skinray train` as users run it."""

import json
import os
import signal
import subprocess

import pytest
import torch

from skinray import storage
from skinray.bundle import read_manifest
from skinray.errors import InputError
from skinray.evaluation import evaluate_model
from skinray.training import DivergenceError, read_history, train
from tests.support.programs import SKINRAY
from tests.support.recipes import build_tiny_overrides, build_tiny_recipe, build_trainer, format_set_options
from tests.support.waiting import wait_until

LONG_SCHEDULE = {"train__epochs": 80, "train__patience": 80}


@pytest.mark.slow
def test_train_refuses_a_second_command_and_resumes_after_a_kill(lesions, skinray_cli, feature_cache, tmp_path):
    run = tmp_path / "run"
    recipe = build_tiny_recipe("causalproto", **LONG_SCHEDULE)
    command = ["train", "causalproto", "--data", lesions.uri, "--out", run]
    command += format_set_options(build_tiny_overrides("causalproto", **LONG_SCHEDULE))
    checkpoint = run / "_work/checkpoints/training.safetensors"
    with subprocess.Popen([SKINRAY, *command], start_new_session=True) as process:
        try:
            wait_until(lambda: (run / "run.json").exists() or process.poll() is not None)
            with pytest.raises(InputError, match="another skinray command"):
                train(recipe, lesions.uri, run)
            assert (run / "run.json").exists()
            while not checkpoint.exists():
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert not (run / "model").exists()

    changed = skinray_cli(*command, "--set", "model.beta=0.25")
    assert changed.returncode == 2
    assert "model.beta was 0.5 and is now 0.25" in changed.stderr
    assert "Traceback" not in changed.stderr

    resumed = skinray_cli(*command)
    assert resumed.returncode == 0, resumed.stderr
    assert "Device: cpu" in resumed.stderr
    assert "Resuming training after epoch" in resumed.stderr
    assert "epoch 1:" not in resumed.stderr
    assert "synthetic" in resumed.stdout
    assert "synthetic" in (run / "model/README.md").read_text()
    expected_epochs = build_trainer(recipe, lesions, feature_cache).fit().history
    stored_metrics = [epoch.validation_metrics for epoch in read_history(run).epochs]
    assert stored_metrics == [epoch.validation_metrics for epoch in expected_epochs]
    assert sorted(path.name for path in run.iterdir()) == ["history.json", "model", "run.json"]

    evaluated = skinray_cli("evaluate", run, "--data", lesions.uri, "--out", tmp_path / "eval")
    assert evaluated.returncode == 0, evaluated.stderr
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["n"] == lesions.count_rows("test")


def test_train_leaves_its_directory_empty_after_an_invalid_backbone(cluster, lesions, tmp_path):
    with pytest.raises(InputError, match="no model named"):
        train(build_tiny_recipe("blackbox", model__backbone="resnet51x"), lesions.uri, tmp_path)
    assert not list(tmp_path.iterdir())


def test_train_accepts_a_corrected_recipe_after_divergence(cluster, lesions, tmp_path):
    with pytest.raises(DivergenceError):
        train(build_tiny_recipe("causalproto", train__learning_rate=1e30), lesions.uri, tmp_path)
    recipe = build_tiny_recipe("causalproto")
    assert train(recipe, lesions.uri, tmp_path).recipe == recipe


def test_train_refuses_a_directory_of_other_files(lesions, tmp_path):
    (tmp_path / "thesis.txt").write_text("a user's file")
    with pytest.raises(InputError, match="not empty"):
        train(build_tiny_recipe("blackbox"), lesions.uri, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_train_runs_mica_on_two_workers_with_everything_on_s3(lesions, text_encoder, s3, skinray_cli):
    data = f"{s3}/data"
    run = f"{s3}/run"
    for file in storage.walk(lesions.uri):
        storage.write_bytes(storage.join(data, storage.get_name(file.uri)), storage.read_bytes(file.uri))
    options = format_set_options(build_tiny_overrides("mica", text_encoder))
    process = skinray_cli("train", "mica", "--data", data, "--out", run, "--workers", 2, *options)
    assert process.returncode == 0, process.stderr
    metrics = evaluate_model(run, data, f"{s3}/eval")
    assert metrics == storage.read_json(f"{s3}/eval/metrics.json")
    assert metrics["model_id"] == read_manifest(run).id
    assert metrics["concept_auc"] > 0.6


@pytest.mark.slow
def test_train_refuses_a_reserved_gpu_that_torch_cannot_use(lesions, skinray_cli, monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 2}))
    options = format_set_options(build_tiny_overrides("blackbox"))
    process = skinray_cli("train", "blackbox", "--data", lesions.uri, "--out", tmp_path, *options)
    assert process.returncode == 2, process.stderr
    assert "Ray reserved a GPU" in process.stderr
    assert "NVIDIA driver" in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())
