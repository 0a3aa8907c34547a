"""A real Prometheus, with the shipped config, scrapes a cluster that trains, scores and serves."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import ray
import urllib3
import yaml

from skinray.cli import main
from skinray.serving import ServeSettings, run_deployment
from skinray.training import train
from tests.support.archives import encode_lesion, write_archive
from tests.support.programs import require_program
from tests.support.recipes import build_tiny_recipe
from tests.support.s3 import find_free_port
from tests.support.serve_clients import ApiClient
from tests.support.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
RULES = [rule["expr"] for rule in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]]
# A rule returns nothing unless it fires, so each of its series is queried separately.
SERIES = {series for rule in RULES for series in re.findall(r"\w*skinray_\w+(?:\{.*?\})?", rule)}


@pytest.fixture
def servers(cluster, tmp_path):
    """The addresses of Prometheus and its Pushgateway."""
    prometheus, gateway = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus") / "prometheus.yml"
    text = config.read_text().replace("127.0.0.1:8265", ray._private.worker.get_dashboard_url())
    text = text.replace("/etc/prometheus/ray-token", os.environ["RAY_AUTH_TOKEN_PATH"])
    config.write_text(text.replace("127.0.0.1:9091", gateway).replace("interval: 10s", "interval: 1s"))
    subprocess.run([require_program("promtool"), "check", "config", config], check=True)
    with ExitStack() as stack:
        for name, address, *options in (
            ("prometheus", prometheus, f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'series'}"),
            ("prometheus-pushgateway", gateway, "--persistence.file="),
        ):
            process = stack.enter_context(
                subprocess.Popen([require_program(name), f"--web.listen-address={address}", *options])
            )
            stack.callback(process.kill)
        yield prometheus, gateway


def test_every_query_of_the_dashboard_and_the_rules_finds_its_series(servers, lesions, feature_cache, tmp_path):
    prometheus, gateway = servers
    missing_queries = {*QUERIES, *SERIES}

    def query_values(query):
        with suppress(urllib3.exceptions.HTTPError):
            # A range query, since a worker's series end when it exits.
            response = urllib3.request(
                "GET", f"http://{prometheus}/api/v1/query", fields={"query": f"({query})[10m:1s]"}
            )
            series = [] if response.status == 503 else response.json()["data"]["result"]  # 503 during start-up
            return [value for result in series for _, value in result["values"] if value != "NaN"]

    def are_all_found():
        missing_queries.difference_update(list(filter(query_values, missing_queries)))
        time.sleep(1)
        return not missing_queries

    def run_score(*options):
        with pytest.raises(SystemExit) as exit_info:
            main(["score", archive, f"--model={run}", f"--out={out}", f"--pushgateway={gateway}", *options])
        return exit_info.value.code

    wait_until(lambda: "1" in (query_values('max(up{job="ray"})') or []), 60)
    run = str(tmp_path / "run")
    out = str(tmp_path / "results")
    train(build_tiny_recipe("blackbox", cache=str(feature_cache)), lesions.uri, run)
    archive = write_archive(tmp_path / "archive", {f"{seed}.jpg": encode_lesion(seed) for seed in range(4)})
    assert run_score("--workers=1") == 0
    write_archive(archive, {"truncated.jpg": encode_lesion(0)[:900]})
    assert run_score("--workers=1") == 1
    with (
        run_deployment(ServeSettings(model=run, out=out, max_replicas=1), "127.0.0.1", find_free_port()) as url,
        ApiClient(url).generate_load([encode_lesion(0), b"junk"], client_count=1, interval_seconds=0.2),
        suppress(AssertionError),
    ):
        wait_until(are_all_found, 40)
    assert not missing_queries, sorted(missing_queries)
    assert query_values("skinray_nightly_failed")[-1] == "1"
    assert query_values("skinray_nightly_last_success_timestamp_seconds")
    assert query_values('ray_skinray_images_total{path="batch", status="ok"}')[-1] == "4"
