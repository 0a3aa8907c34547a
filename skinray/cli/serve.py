"""`skinray serve`."""

import signal
from contextlib import suppress
from typing import Annotated, NoReturn

import typer


def serve(
    model: Annotated[str, typer.Option(help="A model bundle or run. A new bundle there is loaded while serving.")],
    out: Annotated[str, typer.Option(help="The directory or S3 prefix of the results.")],
    host: Annotated[str, typer.Option(help="Any address but loopback needs SKINRAY_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    min_replicas: Annotated[int | None, typer.Option(help="Default: two, where two fit.")] = None,
    max_replicas: Annotated[int | None, typer.Option(help="Default: one per GPU, else one per core.")] = None,
) -> None:
    """Score images over HTTP with Ray Serve, and store every result."""
    from skinray.serving import ServeSettings, monitor_deployment, run_deployment

    settings = ServeSettings(model=model, out=out, min_replicas=min_replicas, max_replicas=max_replicas)
    with run_deployment(settings, host, port) as url, suppress(KeyboardInterrupt):
        # Set only now, because Ray installs a SIGTERM handler when it starts.
        signal.signal(signal.SIGINT, _interrupt_monitoring)
        signal.signal(signal.SIGTERM, _interrupt_monitoring)
        print(f"Serving at {url} (API at {url}/docs). Ctrl-C stops it.", flush=True)
        monitor_deployment()


def _interrupt_monitoring(*_: object) -> NoReturn:
    """Raise `KeyboardInterrupt`. A second Ctrl-C then skips the draining of requests; a second SIGTERM does not."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt
