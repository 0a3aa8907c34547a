"""The entry point of `skinray report`: writes RESULTS, a sweep or a run as one HTML file."""

from skinray import storage
from skinray.errors import InputError
from skinray.results import read_results_id
from skinray.tuning import SWEEP_FILE

# The title suffix that base.html has written in every release, and the length of the prefix that holds it.
_REPORT_SIGNATURE = " · skinray</title>".encode()
_SIGNATURE_SEARCH_BYTES = 1024


def write_report(
    source: storage.Uri,
    out: storage.Uri,
    model: storage.Uri | None = None,
    cases: int = 200,
    evaluation: storage.Uri | None = None,
    audit: storage.Uri | None = None,
) -> None:
    """Write the report of `source` to the HTML file `out`, which may replace only an earlier report.

    `model` and `cases` apply if `source` is RESULTS; `evaluation` and `audit` apply if it is a run or a bundle.
    """
    source_uri = storage.normalize_uri(source)
    output_uri = storage.normalize_uri(out)
    _check_output_file(output_uri, source_uri)
    # The imports are local because only a run's page needs torch, and a queue needs no Matplotlib.
    if read_results_id(source_uri):
        from skinray.report.review_queue import render_review_queue

        html = render_review_queue(source_uri, model, cases)
    elif storage.exists(storage.join(source_uri, SWEEP_FILE)):
        from skinray.report.sweep_report import render_sweep_report

        html = render_sweep_report(source_uri)
    else:
        from skinray.report.run_report import render_run_report

        html = render_run_report(source_uri, evaluation, audit)
    storage.write_bytes(output_uri, html.encode())


def _check_output_file(output_uri: str, source_uri: str) -> None:
    """Raise InputError if writing `output_uri` would replace other data, or add a file to a RESULTS directory."""
    if not output_uri.lower().endswith((".html", ".htm")):
        raise InputError(f"--out must name an .html file, not {output_uri}")
    parent_uri = storage.resolve_links(storage.get_parent(output_uri))
    is_below_source = parent_uri.startswith(f"{storage.resolve_links(source_uri)}/")
    if read_results_id(source_uri if is_below_source else parent_uri):
        raise InputError(f"--out {output_uri} is inside the results, where Parquet readers would fail on it")
    if storage.exists(output_uri) and not _is_replaceable(output_uri):
        raise InputError(f"{output_uri} exists and is not a skinray report: choose another --out")


def _is_replaceable(uri: str) -> bool:
    """Return whether `uri` is an empty file, as `mktemp` creates, or a report."""
    if storage.get_file_info(uri) is None:
        return False
    with storage.open_file(uri) as file:
        prefix = file.read(_SIGNATURE_SEARCH_BYTES)
    return not prefix or _REPORT_SIGNATURE in prefix
