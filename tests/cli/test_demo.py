"""The output directory of `skinray demo`. tests/test_package.py runs the demo itself."""

import json
import shutil
from pathlib import Path

import pytest

from skinray.cli import main
from skinray.datasets import write_synthetic_source
from tests.support.directories import read_tree

STORED_DATASET = Path(__file__).parents[1] / "stored" / "version-1" / "dataset"


def assert_demo_is_refused(directory, conflicting_name, capsys):
    tree_before = read_tree(directory)
    with pytest.raises(SystemExit) as exit_info:
        main(["demo", "--out", str(directory)])
    assert exit_info.value.code == 2
    assert f"would overwrite {directory / conflicting_name}," in capsys.readouterr().err
    assert read_tree(directory) == tree_before


@pytest.mark.parametrize("name", ["dataset", "results", "mica", "causalproto-audit", "synthetic-lesions"])
def test_demo_refuses_to_write_to_a_directory_that_it_did_not_create(tmp_path, capsys, name):
    shutil.copytree(STORED_DATASET, tmp_path / name)
    assert_demo_is_refused(tmp_path, name, capsys)


def test_demo_refuses_to_replace_a_real_dataset_in_an_earlier_demo(tmp_path, capsys):
    write_synthetic_source(tmp_path / "synthetic-lesions", 1, size=32)
    summary_path = shutil.copytree(STORED_DATASET, tmp_path / "dataset") / "_dataset.json"
    summary_path.write_text(json.dumps(json.loads(summary_path.read_text()) | {"synthetic": False}))
    assert_demo_is_refused(tmp_path, "dataset", capsys)


def test_demo_starts_in_an_earlier_demo_beside_other_files(tmp_path, monkeypatch):
    write_synthetic_source(tmp_path / "synthetic-lesions", 1, size=32)
    shutil.copytree(STORED_DATASET, tmp_path / "dataset")
    (tmp_path / "notes.txt").touch()

    def stop_demo(*arguments, **options):
        raise RuntimeError("the demo started")

    monkeypatch.setattr("skinray.datasets.write_synthetic_source", stop_demo)
    with pytest.raises(RuntimeError, match="the demo started"):
        main(["demo", "--out", str(tmp_path)])
