"""What `skinray score` pushes. tests/deploy uses a real Pushgateway."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from skinray.cli import main
from skinray.results import read_summaries
from tests.support.archives import encode_lesion, write_archive
from tests.support.s3 import find_free_port

FAILED = "skinray_nightly_failed"
LAST_SUCCESS = "skinray_nightly_last_success_timestamp_seconds"


@pytest.fixture
def gateway():
    """An HTTP server on loopback, with its `address` and the `pushes` that it received."""
    pushes = []

    class PushHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            families = text_string_to_metric_families(self.rfile.read(int(self.headers["Content-Length"])).decode())
            values = {sample.name: sample.value for family in families for sample in family.samples}
            pushes.append(SimpleNamespace(path=self.path, headers=self.headers, values=values))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), PushHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(address=f"127.0.0.1:{server.server_port}", pushes=pushes)
        server.shutdown()


@pytest.fixture
def run_command(score, causalproto_model, tmp_path):
    """Runs `skinray score` on `tmp_path / "archive"`, and returns the exit status."""

    def run_score(gateway_url, *options):
        locations = [f"{tmp_path}/archive", f"--model={causalproto_model}", f"--out={tmp_path}/out"]
        with pytest.raises(SystemExit) as exit_info:
            main(["score", *locations, f"--pushgateway={gateway_url}", *options])
        return exit_info.value.code

    return run_score


def test_a_night_of_unreadable_files_and_its_retry_both_push_a_failure(tmp_path, gateway, run_command, capsys):
    write_archive(tmp_path / "archive", {"a.jpg": encode_lesion(0), "b.jpg": b"", "c.jpg": b""})
    assert run_command(gateway.address) == 1
    output = capsys.readouterr()
    assert "3 new" in output.out
    assert "2 of 3 new files were unreadable" in output.err
    assert run_command(gateway.address) == 1
    assert run_command(gateway.address, "--max-error-share=1", "--retry-errors") == 0
    assert [push.values[FAILED] for push in gateway.pushes] == [1, 1, 0]
    assert [LAST_SUCCESS in push.values for push in gateway.pushes] == [False, False, True]
    assert [summary.new for summary in read_summaries(tmp_path / "out")] == [3, 0, 0]


def test_a_missing_or_empty_archive_pushes_a_failure_to_the_same_group(tmp_path, gateway, run_command):
    assert run_command(gateway.address) == 2
    (tmp_path / "archive").mkdir()
    assert run_command(gateway.address) == 1
    assert [push.values[FAILED] for push in gateway.pushes] == [1, 1]
    assert gateway.pushes[0].path == gateway.pushes[1].path


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_password_in_the_url_authenticates_and_is_never_printed(tmp_path, gateway, run_command, scheme, capsys):
    write_archive(tmp_path / "archive", {"a.jpg": encode_lesion(0)})
    assert run_command(f"{scheme}nightly:s3cr3t%2F@x@{gateway.address}") == 0
    assert gateway.pushes[0].headers["Authorization"] == f"Basic {base64.b64encode(b'nightly:s3cr3t/@x').decode()}"
    assert run_command(f"{scheme}nightly:s3cr3t%2F@x@127.0.0.1:{find_free_port()}") == 1
    output = capsys.readouterr()
    assert "did not reach the Pushgateway" in output.err
    assert "s3cr3t" not in output.out + output.err
