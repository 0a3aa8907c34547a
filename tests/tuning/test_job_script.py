"""`ray job submit` of a script in jobs/, against the cluster of cluster/local.sh."""

import subprocess

import pandas as pd
import pytest

import skinray
from skinray.datasets import draw_lesion
from skinray.report import write_report
from tests.support.clusters import run_cluster_script

pytestmark = pytest.mark.slow


def test_tune_job_script_without_arguments_sweeps_synthetic_lesions(tmp_path):
    with run_cluster_script(tmp_path) as (_, environment):
        command = ["ray", "job", "submit", "--", "python", "jobs/tune_causalproto.py"]
        job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "succeeded" in job.stdout
    assert "small sweep on synthetic lesions" in job.stdout

    sweep_directory = tmp_path / "skinray-demo/causalproto-sweep"
    assert pd.read_parquet(sweep_directory / "trials.parquet")["status"].tolist() == ["complete"] * 6
    filenames = {path.name for path in sweep_directory.iterdir()}
    assert {"best.yaml", "summary.csv", "summary.md", "summary.tex"} <= filenames
    write_report(sweep_directory, tmp_path / "sweep.html")
    html = (tmp_path / "sweep.html").read_text()
    assert html.count('<tr class="winner">') == 1
    assert html.count('alt="Scores by one hyperparameter"') == 6
    assert skinray.load(sweep_directory).predict(draw_lesion(0, 128).image)[0].status == "ok"
