"""Which cases a review queue holds, in what order, and how it labels their malignancy."""

import json
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import safetensors.torch

import skinray
from skinray.batch import score_archive
from skinray.bundle import Manifest
from skinray.bundle.serialization import _compute_model_id
from skinray.cli import main
from skinray.errors import InputError
from skinray.report import write_report
from skinray.results import Result, ResultsWriter, to_table
from tests.support.archives import encode_lesion, write_archive

STORED_MODEL = Path(__file__).parents[1] / "stored" / "version-1" / "mica"
STORED_MODEL_ID = json.loads((STORED_MODEL / "manifest.json").read_text())["id"]
START_TIME = datetime(2027, 1, 1, tzinfo=UTC)


def make_result(uri, probabilities=None, *, status="ok", model_id=STORED_MODEL_ID, seconds=0):
    scored_at = START_TIME + timedelta(seconds=seconds)
    result = Result(uri=uri, version="1", model_id=model_id, status=status, scored_at=scored_at)
    if probabilities:
        result.probabilities = probabilities
        result.diagnosis = max(probabilities, key=probabilities.get)
        result.confidence = probabilities[result.diagnosis]
        result.prediction_set = [result.diagnosis]
        result.evidence = []
    return result


def write_version_1_model(directory, class_name):
    """Copy the stored model with "melanoma" renamed to `class_name` and not listed malignant. Return its manifest."""
    shutil.copytree(STORED_MODEL, directory)
    manifest = json.loads((STORED_MODEL / "manifest.json").read_text().replace('"melanoma"', f'"{class_name}"'))
    manifest["malignant"].remove(class_name)
    weights = safetensors.torch.load_file(STORED_MODEL / "weights.safetensors")
    manifest["id"] = _compute_model_id(Manifest(**manifest), skinray.load(STORED_MODEL).model, weights)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return manifest


def commit_results(directory, results):
    ResultsWriter(directory / "results", results[0].model_id).commit(to_table(results))


def render_queue(directory, **options):
    write_report(directory / "results", directory / "queue.html", **options)
    return (directory / "queue.html").read_text()


def find_case_uris(html):
    return re.findall(r'<article class="case"[^>]* data-uri="([^"]*)"', html)


def find_malignancy_labels(html):
    return re.findall(r'<span class="risk[^"]*">([^<]*)</span>', html)


def test_class_of_unknown_malignancy_is_not_ranked_as_benign_without_the_model(tmp_path):
    classes = ["melanoma", "nevus", "type 7"]
    rows = {"benign": [0.1, 0.89, 0.01], "unknown": [0.04, 0.26, 0.7], "malignant": [0.9, 0.09, 0.01]}
    commit_results(tmp_path, [make_result(uri, dict(zip(classes, row, strict=True))) for uri, row in rows.items()])
    html = render_queue(tmp_path)
    assert find_case_uris(html) == ["malignant", "unknown", "benign"]
    assert find_malignancy_labels(html) == [f"malignant or unknown {percent}%" for percent in (91, 74, 11)]
    assert re.search(r'id="unknown-malignancy">[^<]*type 7\.', html)


@pytest.mark.parametrize(
    ("class_name", "expected_label"),
    [("Melanoma in situ", "malignant 74%"), ("type 7", "malignant or unknown 74%")],
)
@pytest.mark.parametrize("has_model", [True, False])
def test_class_that_a_version_1_model_does_not_list_as_malignant_is_ranked_high(
    tmp_path, class_name, expected_label, has_model
):
    model = tmp_path / "model"
    manifest = write_version_1_model(model, class_name)
    results = [
        make_result(uri, dict(zip(manifest["classes"], row, strict=True)), model_id=manifest["id"])
        for uri, row in {"benign": [0.1, 0.01, 0.89], "suspicious": [0.04, 0.7, 0.26]}.items()
    ]
    commit_results(tmp_path, results)
    html = render_queue(tmp_path, model=model if has_model else None)
    assert find_case_uris(html) == ["suspicious", "benign"]
    assert find_malignancy_labels(html)[0] == expected_label


@pytest.mark.parametrize(
    ("classes", "expected_uris", "expected_heading"),
    [
        (["nevus", "dermatofibroma"], ["uncertain", "second", "first"], "the least certain first"),
        (["melanoma", "bcc"], ["uncertain", "second", "first"], "the least certain first"),
        (["type 7", "type 8"], ["uncertain", "second", "first"], "the least certain first"),
        (["melanoma", "nevus"], ["first", "uncertain", "second"], "the most likely malignant first"),
        (["melanoma", "type 7"], ["first", "uncertain", "second"], "the most likely malignant first"),
        (["nevus", "type 7"], ["second", "uncertain", "first"], "the least likely benign first"),
    ],
)
def test_diagnosis_order_follows_the_malignancy_of_the_classes(tmp_path, classes, expected_uris, expected_heading):
    rows = {"first": [0.9, 0.1], "uncertain": [0.55, 0.45], "second": [0.2, 0.8]}
    commit_results(tmp_path, [make_result(uri, dict(zip(classes, row, strict=True))) for uri, row in rows.items()])
    html = render_queue(tmp_path)
    assert find_case_uris(html) == expected_uris
    assert expected_heading in html


def test_cases_are_selected_across_commits_and_counted_in_full(tmp_path):
    for commit_index in range(5):
        indices = range(commit_index, 50, 5)
        results = [make_result(f"ok-{i}", {"nevus": 1 - i / 50, "melanoma": i / 50}) for i in indices]
        results += [make_result(f"error-{i}", status="error", seconds=i) for i in indices]
        results += [make_result(f"abstained-{i}", status="abstained", seconds=-i) for i in indices]
        commit_results(tmp_path, results)
    html = render_queue(tmp_path, cases=5)
    expected_diagnoses = ["ok-49", "ok-48", "ok-47", "ok-46", "ok-45"]
    assert find_case_uris(html) == [*expected_diagnoses, "abstained-0", "abstained-1", "error-49", "error-48"]
    assert "the first 5 of 50" in html
    assert "26 nevus, 24 melanoma." in html


def test_review_queue_defaults_to_the_model_that_scored_last(tmp_path):
    commit_results(tmp_path, [make_result("a", {"melanoma": 0.2, "nevus": 0.8}, model_id="newer", seconds=1)])
    commit_results(tmp_path, [make_result("a", {"melanoma": 0.9, "nevus": 0.1}, model_id="older")])
    html = render_queue(tmp_path)
    assert find_malignancy_labels(html) == ["malignant 20%"]
    assert "Rows of older are not shown" in html
    with pytest.raises(InputError, match=f"no rows of model {STORED_MODEL_ID}, only of newer, older"):
        render_queue(tmp_path, model=STORED_MODEL)


def test_file_that_left_the_archive_is_not_a_case(tmp_path, monkeypatch):
    monkeypatch.setattr("skinray.batch.job.has_cluster_address", lambda: False)
    archive = Path(write_archive(tmp_path / "archive", {f"{seed}.jpg": encode_lesion(seed) for seed in range(3)}))
    (tmp_path / "link").symlink_to(archive)
    score_archive(tmp_path / "link", STORED_MODEL, tmp_path / "results")
    (archive / "0.jpg").unlink()
    (archive / "1.jpg").rename(archive / "renamed.jpg")
    score_archive(archive, STORED_MODEL, tmp_path / "results")
    html = render_queue(tmp_path)
    assert sorted(find_case_uris(html)) == [str(archive / "2.jpg"), str(archive / "renamed.jpg")]
    assert "The image is not available" not in html


def test_declared_malignancy_is_used_after_the_model_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("skinray.batch.job.has_cluster_address", lambda: False)
    with pytest.raises(SystemExit, match="0"):
        main(["edit", str(STORED_MODEL), "--malignant", "nevus", "--out", str(tmp_path / "model")])
    archive = write_archive(tmp_path / "archive", {"0.jpg": encode_lesion(0)})
    score_archive(archive, STORED_MODEL, tmp_path / "results")
    assert find_malignancy_labels(render_queue(tmp_path)) != ["malignant &gt;99%"]
    score_archive(archive, tmp_path / "model", tmp_path / "results")
    shutil.rmtree(tmp_path / "model")
    html = render_queue(tmp_path)
    assert "The model was not found" in html
    assert find_malignancy_labels(html) == ["malignant &gt;99%"]


@pytest.mark.parametrize(("name", "expected_text"), [("causalproto", ".prototype-5 "), ("mica", '"biases"')])
def test_review_queue_with_a_model_imports_no_torch(tmp_path, name, expected_text):
    """Importing torch and building the model would take most of the memory that a report may use."""
    script = "import sys, skinray.report as r; r.write_report(*sys.argv[1:]); print('torch' in sys.modules)"
    arguments = [STORED_MODEL.with_name("results"), tmp_path / "queue.html", STORED_MODEL.with_name(name)]
    assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).strip() == "False"
    assert expected_text in (tmp_path / "queue.html").read_text()
