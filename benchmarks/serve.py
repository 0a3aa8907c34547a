"""Compare `skinray serve` with batch scoring and with `predict`. The clients run on the same machine.

    python -m benchmarks.serve IMAGES --model MODEL [--count 2000] [--seconds 30] [--port 8000]

Both throughputs are steady-state, without start-up. A tenth of the requests are truncated files, which are not counted.
"""

import itertools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import urllib3

import skinray
from benchmarks.commands import SKINRAY, create_parser, time_command
from benchmarks.score import make_archive
from skinray.inference import Scorer

CLIENT_COUNT = 32
WARM_UP_SECONDS = 5
LATENCY_SAMPLE_COUNT = 40


class Response(NamedTuple):
    uri: str
    status: int
    finish_time: float


PostImageFn = Callable[[bytes], Response]


@contextmanager
def run_server(model: str, results: Path, port: int) -> Iterator[PostImageFn]:
    """Run `skinray serve` on loopback, and yield a function that posts one image under a new URI."""
    http = urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=CLIENT_COUNT, retries=False, timeout=180)

    def post_image(body: bytes) -> Response:
        uri = uuid4().hex
        status = http.request("POST", f"/v1/score?uri={uri}", body=body).status
        return Response(uri, status, time.perf_counter())

    command = [str(SKINRAY), "serve", f"--model={model}", f"--out={results}", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | {"SKINRAY_TOKEN": ""}, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stdout.readline().startswith(b"Serving at"), "the server did not start"
            yield post_image
        finally:
            server.terminate()


def measure_batch_throughput(archive: Path, model: str, results: Path) -> float:
    """Return the images per second of `skinray score` between its first and last tenth of rows."""
    time_command(SKINRAY, "score", archive, "--model", model, "--out", results)
    times = sorted(skinray.read_results(results, columns=["scored_at"])["scored_at"])
    start = len(times) // 10
    end = len(times) * 9 // 10
    return (end - start) / (times[end] - times[start]).total_seconds()


def measure_serving_throughput(post_image: PostImageFn, bodies: list[bytes], results: Path, seconds: float) -> float:
    """Return the images per second that `CLIENT_COUNT` closed-loop clients get scored during `seconds`."""
    start_time = time.perf_counter() + WARM_UP_SECONDS
    end_time = start_time + seconds
    next_bodies = itertools.cycle(bodies)

    def run_client() -> list[Response]:
        responses = []
        while time.perf_counter() < end_time:
            responses.append(post_image(next(next_bodies)))
        return responses

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = [pool.submit(run_client) for _ in range(CLIENT_COUNT)]
    responses = [response for client in clients for response in client.result()]
    assert {response.status for response in responses} == {HTTPStatus.OK, HTTPStatus.UNPROCESSABLE_ENTITY}
    scored = [response for response in responses if response.status == HTTPStatus.OK]
    assert {response.uri for response in scored} <= set(skinray.read_results(results, columns=["uri"])["uri"])
    return sum(start_time <= response.finish_time < end_time for response in scored) / seconds


def measure_median_latency_ms(score: Callable[[bytes], object], bodies: list[bytes]) -> float:
    latencies = []
    for body in bodies[:LATENCY_SAMPLE_COUNT]:
        start_time = time.perf_counter()
        score(body)
        latencies.append(time.perf_counter() - start_time)
        time.sleep(0.03)
    return 1000 * statistics.median(latencies)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path, metavar="IMAGES")
    parser.add_argument("--model", required=True)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "archive")
        make_archive(options.image_directory, archive, options.count)
        valid_bodies = [path.read_bytes() for path in sorted(archive.iterdir())[:200]]
        mixed_bodies = [body if index % 10 else body[: len(body) // 2] for index, body in enumerate(valid_bodies)]
        batch_throughput = measure_batch_throughput(archive, options.model, Path(directory, "batch-results"))
        results = Path(directory, "serving-results")
        with run_server(options.model, results, options.port) as post_image:
            throughput = measure_serving_throughput(post_image, mixed_bodies, results, options.seconds)
            request_ms = measure_median_latency_ms(post_image, valid_bodies)

    scorer = Scorer.open(options.model)
    predict_ms = measure_median_latency_ms(lambda body: scorer.predict([body]), valid_bodies)
    print(f"batch: {batch_throughput:.1f} images/s")
    print(f"{CLIENT_COUNT} clients: {throughput:.1f} images/s, {throughput / batch_throughput:.0%} of batch")
    print(f"predict: median {predict_ms:.0f} ms")
    print(f"a single request: median {request_ms:.0f} ms, {request_ms - predict_ms:.0f} ms more than predict")


if __name__ == "__main__":
    main()
