import shutil
from functools import partial
from pathlib import Path

import pytest

import skinray
from skinray import storage
from skinray.errors import InputError
from skinray.evaluation import audit_model, evaluate_model

STORED = Path(__file__).parents[1] / "stored" / "version-1"

run_evaluate = partial(evaluate_model, STORED / "causalproto", STORED / "dataset")
run_audit = partial(audit_model, STORED / "causalproto", STORED / "dataset", max_image_count=2)
both_commands = pytest.mark.parametrize("run_command", [run_evaluate, run_audit], ids=["evaluate", "audit"])


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@both_commands
@pytest.mark.parametrize("content", ["user files", "results", "dataset", "causalproto"])
def test_output_directory_with_other_content_is_refused_and_unchanged(run_command, content, tmp_path):
    if content == "user files":
        (tmp_path / "metrics.json").write_text('{"model_id": "mine", "auc": 0.9}')
        (tmp_path / "audit.json").write_text("not JSON")
    else:
        shutil.copytree(STORED / content, tmp_path, dirs_exist_ok=True)
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="is not empty"):
        run_command(tmp_path)
    assert read_tree(tmp_path) == before


@both_commands
def test_output_directory_of_a_running_command_is_refused(run_command, tmp_path):
    with (
        storage.lock_output_directory(tmp_path, storage.OutputKind("test")),
        pytest.raises(InputError, match="another skinray command"),
    ):
        run_command(tmp_path)


@both_commands
def test_output_directory_is_reusable_also_without_its_marker(run_command, tmp_path):
    expected = run_command(tmp_path)
    assert run_command(tmp_path) == expected
    (marker,) = tmp_path.glob("_*.json")
    marker.unlink()  # release 0.1.0 wrote none
    assert run_command(tmp_path) == expected


def test_output_directory_holds_an_evaluation_and_an_audit_but_overwrites_no_user_file(tmp_path):
    run_audit(tmp_path)
    (tmp_path / "submission.csv").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        run_evaluate(tmp_path)
    (tmp_path / "submission.csv").unlink()
    run_evaluate(tmp_path)
    assert (tmp_path / "audit.json").exists()
    assert (tmp_path / "metrics.json").exists()


def test_output_directory_keeps_no_thumbnail_of_an_earlier_audit(tmp_path):
    assert run_audit(tmp_path)["dictionary"]
    audit_model(STORED / "mica", STORED / "dataset", tmp_path, max_image_count=2)
    assert not list(tmp_path.rglob("*.jpg"))


def test_output_directories_of_edit_evaluate_and_audit_may_be_on_s3(s3):
    edited = skinray.load(STORED / "causalproto").set_prior(
        {"nv": 8, "mel": 1, "bcc": 1}, out=storage.join(s3, "model")
    )
    output_uri = storage.join(s3, "output")
    metrics = evaluate_model(edited.uri, STORED / "dataset", output_uri)
    report = audit_model(edited.uri, STORED / "dataset", output_uri, max_image_count=2)
    assert storage.read_json(storage.join(output_uri, "metrics.json")) == metrics
    assert storage.read_json(storage.join(output_uri, "audit.json")) == report
    with pytest.raises(InputError, match="is not empty"):
        run_evaluate(edited.uri)
