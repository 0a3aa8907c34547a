"""Files as each released format version stored them, made from synthetic lesions. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import skinray
from skinray.datasets import Dataset
from skinray.errors import InputError
from skinray.evaluation import evaluate_model
from skinray.report import write_report
from skinray.results import CommitOutcome, ResultsWriter, read_summaries, to_table
from skinray.tuning import SweepConfig, tune
from tests.support.directories import read_tree

STORED = Path(__file__).parent / "stored" / "version-1"


@pytest.fixture
def stored_sweep_config():
    settings = json.loads((STORED / "sweep/sweep.json").read_text())["settings"]
    fields = {key: value for key, value in settings.items() if key in SweepConfig.model_fields}
    return SweepConfig(**fields | {"recipe": "causalproto"})


@pytest.mark.parametrize("name", ["causalproto", "mica"])
def test_stored_model_reproduces_its_stored_results_on_the_stored_dataset(name, tmp_path):
    model = skinray.load(STORED / name)
    images = Dataset.open(STORED / "dataset").read_table("test").to_pandas()
    rows = skinray.read_results(STORED / "results").query("model_id == @model.manifest.id").set_index("uri")
    assert len(rows) == len(images) > 0
    for image_id, result in zip(images["id"], model.predict(images["image"]), strict=True):
        assert result.probabilities == pytest.approx(rows.loc[image_id, "probabilities"], abs=1e-3)
        assert [item.name for item in result.evidence] == [item["name"] for item in rows.loc[image_id, "evidence"]]
    metrics = evaluate_model(STORED / name, STORED / "dataset", tmp_path, "val")
    assert metrics["auc"] == pytest.approx(model.manifest.metrics["auc"], abs=0.05)


def test_stored_results_accept_a_new_row_and_recognise_a_stored_one(tmp_path):
    results = shutil.copytree(STORED / "results", tmp_path / "results")
    table = Dataset.open(STORED / "dataset").read_table("test")
    stored_result, new_result = skinray.load(STORED / "mica").predict(table["image"].to_pylist()[:2])
    stored_result.uri = table["id"][0].as_py()
    new_result.uri = "new"
    outcomes = ResultsWriter(results, stored_result.model_id).commit(to_table([stored_result, new_result]))
    assert outcomes == [CommitOutcome.ALREADY_STORED, CommitOutcome.ADDED]


def test_write_report_reads_the_stored_run_sweep_and_results(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    shutil.copytree(STORED / "causalproto", run / "model")
    expected_texts = {run: "Learning curves", STORED / "sweep": "winner", STORED / "results": "Diagnosed"}
    for source, expected_text in expected_texts.items():
        write_report(source, tmp_path / "page.html")
        assert expected_text in (tmp_path / "page.html").read_text()


def test_read_summaries_reads_the_stored_run_summary():
    (summary,) = read_summaries(str(STORED / "results"))
    assert summary.new == Dataset.open(STORED / "dataset").count_rows("test")
    assert summary.drift.features is not None


def test_tune_accepts_the_stored_sweep_only_with_its_settings(stored_sweep_config, tmp_path):
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    tree_before = read_tree(sweep)
    ranking = tune(stored_sweep_config, STORED / "dataset", sweep)
    assert len(ranking.trials) == 4
    assert ranking.get_best_config().name == "default"
    with pytest.raises(InputError, match="trials was 4 and is now 6"):
        tune(stored_sweep_config.model_copy(update={"trials": 6}), STORED / "dataset", sweep)
    assert read_tree(sweep) == tree_before


def test_tune_resumes_the_stored_sweep_and_writes_the_same_format(cluster, stored_sweep_config, tmp_path):
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    for name in ("summary.md", "trials/0-0.json", "trials/0-1.json"):
        (sweep / name).unlink()
    finished_keys = []
    tune(stored_sweep_config, STORED / "dataset", sweep, lambda config, trial: finished_keys.append(trial.key))
    assert sorted(finished_keys) == [(0, 0), (0, 1)]
    for name in ("settings.json", "trials/1-0.json"):
        assert (sweep / name).read_bytes() == (STORED / "sweep" / name).read_bytes()
    for name, read_table in (("trials.parquet", pd.read_parquet), ("summary.csv", pd.read_csv)):
        assert list(read_table(sweep / name)) == list(read_table(STORED / "sweep" / name))
