"""deploy/serve.yaml, deployed as `serve deploy` does it: through the dashboard of a running cluster."""

from collections.abc import Iterator
from pathlib import Path

import pytest
import ray
import yaml
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

import skinray
from skinray.bundle import read_manifest
from tests.support.archives import encode_lesion
from tests.support.s3 import find_free_port
from tests.support.serve_clients import ApiClient
from tests.support.waiting import wait_until


@pytest.fixture
def dashboard(cluster: None) -> Iterator[ServeSubmissionClient]:
    client = ServeSubmissionClient(f"http://{ray._private.worker.get_dashboard_url()}")
    yield client
    client.delete_applications()


@pytest.fixture
def config(tmp_path: Path, mica_model) -> dict:
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy/serve.yaml").read_text())
    assert config["http_options"]["host"] == "127.0.0.1"
    config["http_options"]["port"] = find_free_port()
    config["applications"][0]["args"].update(model=str(mica_model), out=str(tmp_path), max_replicas=1)
    return config


def get_application_status(dashboard: ServeSubmissionClient) -> str:
    return dashboard.get_serve_details()["applications"]["skinray"]["status"]


def test_serve_yaml_deploys_another_model_without_dropping_a_request(dashboard, config, tmp_path, causalproto_model):
    dashboard.deploy_applications(config)
    wait_until(lambda: get_application_status(dashboard) in ("RUNNING", "DEPLOY_FAILED"))
    assert get_application_status(dashboard) == "RUNNING"
    client = ApiClient(f"http://127.0.0.1:{config['http_options']['port']}")
    wait_until(lambda: client.send_request("GET", "/healthz").status == 200)
    # Only the proxy serves this path, so the middleware is in the proxy.
    assert client.send_request("GET", "/-/routes", headers={"Host": "example.org"}).status == 403

    new_model_id = read_manifest(causalproto_model).id
    with client.generate_load([encode_lesion(0)], client_count=2, interval_seconds=0.1) as records:
        wait_until(lambda: records)
        config["applications"][0]["args"]["model"] = str(causalproto_model)
        dashboard.deploy_applications(config)
        wait_until(lambda: [record.model_id for record in records[-20:]] == [new_model_id] * 20)
    assert records[0].model_id != new_model_id
    assert {record.status for record in records} == {200}
    assert {record.uri for record in records} == set(skinray.read_results(tmp_path)["uri"])


def test_serve_yaml_refuses_a_public_host_without_a_token(dashboard, config) -> None:
    # This address is reserved for documentation, so nothing can listen on it even if the check fails.
    config["http_options"]["host"] = "192.0.2.1"
    with pytest.raises(RuntimeError, match="without a token"):
        dashboard.deploy_applications(config)
