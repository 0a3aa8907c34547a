"""Serve a directory as a read-only S3 bucket with added latency. moto would use too much of the CPU being measured."""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.sax.saxutils import escape

from aiohttp import web

BUCKET_URI = "s3://archive"
LATENCY_SECONDS = 0.03
MAX_KEYS_PER_PAGE = 1000


def _run_server(directory: Path, listener: socket.socket) -> None:
    sizes = sorted((path.name, path.stat().st_size) for path in directory.iterdir())

    async def list_objects(request: web.Request) -> web.Response:
        await asyncio.sleep(LATENCY_SECONDS)
        start = int(request.query.get("continuation-token", 0))
        end = start + int(request.query.get("max-keys", MAX_KEYS_PER_PAGE))
        body = "".join(
            f"<Contents><Key>{escape(name)}</Key><Size>{size}</Size><ETag>1</ETag></Contents>"
            for name, size in sizes[start:end]
        )
        if end < len(sizes):
            body += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        return web.Response(text=f"<ListBucketResult>{body}</ListBucketResult>")

    async def get_object(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(LATENCY_SECONDS)
        return web.FileResponse(directory / Path(request.match_info["name"]).name)

    application = web.Application()
    application.add_routes([web.get("/archive", list_objects), web.get("/archive/{name}", get_object)])
    web.run_app(application, sock=listener, print=None, access_log=None)


@contextmanager
def serve_bucket(directory: Path) -> Iterator[dict[str, str]]:
    """Serve `directory` on loopback as `BUCKET_URI`, and yield the environment for a command that reads it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        environment |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        server = multiprocessing.get_context("spawn").Process(target=_run_server, args=(directory, listener))
        server.start()
        try:
            yield environment
        finally:
            server.kill()
            server.join()
