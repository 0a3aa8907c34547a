"""Pushing a run's metrics to a Prometheus Pushgateway, since the run ends before Prometheus can scrape it."""

import math
import re
import time
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, Gauge, pushadd_to_gateway
from prometheus_client.exposition import basic_auth_handler, default_handler

from skinray import storage
from skinray.errors import InputError, SkinrayError
from skinray.escaping import mask_password
from skinray.results import RunSummary

_FILE_OUTCOMES = ("new", "abstained", "errors", "skipped", "removed", "unfetched", "inaccessible")
_TIMEOUT_SECONDS = 10
_URL_WITH_CREDENTIALS = re.compile(r"(?P<scheme>\w+://)?(?P<username>[^:]*):?(?P<password>.*)@(?P<address>[^@]*)", re.S)


def push_summary(summary: RunSummary, gateway_url: str) -> None:
    """Push the metrics of `summary`. A failed run does not update the time of the last success."""
    registry = _create_registry(has_failed=summary.failure is not None)
    files = _add_gauge(registry, "files", "Files of the last run", "outcome")
    for outcome in _FILE_OUTCOMES:
        files.labels(outcome).set(getattr(summary, outcome))
    drift = _add_gauge(registry, "drift", "Drift from the training data", "measure")
    for measure, value in summary.drift:
        drift.labels(measure).set(math.nan if value is None else value)
    _add_gauge(registry, "images_per_second", "The last run's throughput").set(summary.images_per_second)
    _add_gauge(registry, "missing_parts", "Lost files of RESULTS that the last run found").set(
        len(summary.missing_parts)
    )
    _push_metrics(registry, summary.results, gateway_url)


def push_failure(results_uri: str, gateway_url: str) -> None:
    """Push that a run into `results_uri` failed before it had a summary."""
    with suppress(InputError):
        results_uri = storage.normalize_uri(results_uri)
    _push_metrics(_create_registry(has_failed=True), mask_password(results_uri), gateway_url)


def _create_registry(has_failed: bool) -> CollectorRegistry:
    registry = CollectorRegistry()
    _add_gauge(registry, "failed", "1 if the last run failed").set(has_failed)
    if not has_failed:
        _add_gauge(registry, "last_success_timestamp_seconds", "When the last successful run ended").set(time.time())
    return registry


def _add_gauge(registry: CollectorRegistry, name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"skinray_nightly_{name}", description, labels, registry=registry)


def _push_metrics(registry: CollectorRegistry, results_uri: str, gateway_url: str) -> None:
    """Push `registry`. Credentials in `gateway_url` are sent as HTTP Basic authentication, and appear in no error."""
    handler = default_handler
    if match := _URL_WITH_CREDENTIALS.fullmatch(gateway_url):
        gateway_url = (match["scheme"] or "") + match["address"]
        handler = partial(basic_auth_handler, username=unquote(match["username"]), password=unquote(match["password"]))
    try:
        pushadd_to_gateway(gateway_url, "skinray", registry, {"results": results_uri}, _TIMEOUT_SECONDS, handler)
    except (OSError, ValueError, HTTPException) as error:
        raise SkinrayError(f"the run's metrics did not reach the Pushgateway at {gateway_url}: {error}") from error
