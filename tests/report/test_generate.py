"""Where `report` writes, and what it refuses to replace."""

import errno
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from skinray import storage
from skinray.cli import main
from skinray.errors import InputError
from skinray.report import write_report

STORED = Path(__file__).parents[1] / "stored" / "version-1"


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(STORED / "results", tmp_path / "results")


def test_write_report_refuses_an_output_inside_results(results, tmp_path):
    row_count = len(pd.read_parquet(results))
    (tmp_path / "link").symlink_to(results)
    for source, output_path in [
        (results, results / "page.html"),
        (results, results / "pages" / "page.html"),
        (results, tmp_path / "link" / "page.html"),
        (STORED / "sweep", results / "page.html"),
    ]:
        with pytest.raises(InputError, match="inside the results"):
            write_report(source, output_path)
    assert len(pd.read_parquet(results)) == row_count


@pytest.mark.parametrize(("filename", "cause"), [("labels.csv", r"\.html"), ("index.html", "not a skinray report")])
def test_write_report_does_not_replace_another_file(results, tmp_path, filename, cause):
    (tmp_path / filename).write_text("<title>Notes on skinray</title>")
    with pytest.raises(InputError, match=cause):
        write_report(results, tmp_path / filename)
    assert (tmp_path / filename).read_text() == "<title>Notes on skinray</title>"


def test_write_report_refuses_a_directory(results, tmp_path):
    (tmp_path / "site.html").mkdir()
    with pytest.raises(InputError, match="not a skinray report"):
        write_report(results, tmp_path / "site.html")


def test_write_report_replaces_an_empty_file_and_an_earlier_report(results, tmp_path):
    output_path = tmp_path / "page.html"
    output_path.touch()
    write_report(STORED / "sweep", output_path)
    write_report(results, output_path)
    assert "Review queue" in output_path.read_text()


def test_write_report_replaces_a_report_on_s3_but_no_other_object(results, s3):
    for _ in range(2):
        write_report(results, f"{s3}/page.html")
    assert b"Review queue" in storage.read_bytes(f"{s3}/page.html")
    storage.write_bytes(f"{s3}/index.html", b"<html>")
    with pytest.raises(InputError, match="not a skinray report"):
        write_report(results, f"{s3}/index.html")


def test_report_command_on_a_full_disk_prints_one_message_and_keeps_the_earlier_report(
    results, tmp_path, monkeypatch, capsys
):
    output_path = tmp_path / "pages" / "page.html"
    write_report(results, output_path)
    earlier_report = output_path.read_bytes()

    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(SystemExit) as exit_info:
        main(["report", str(results), "--out", str(output_path), "--cases", "1"])
    assert exit_info.value.code == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "disk is full" in message
    assert list(output_path.parent.iterdir()) == [output_path]
    assert output_path.read_bytes() == earlier_report
