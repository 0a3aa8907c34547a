"""A scoring run: give each new or changed image of an archive a row in RESULTS, and mark the files that have left."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from datetime import UTC, datetime, timedelta

from skinray import storage
from skinray.batch.archive import Archive, encode_uri, has_no_files, open_archive
from skinray.batch.fetch import BatchOutput
from skinray.batch.file_scorer import CORES_PER_ACTOR, FileScorer, ScoringJobConfig
from skinray.batch.listing import (
    FILES_PER_CHUNK,
    Listing,
    NonImageCache,
    batched,
    deserialize_files,
    list_archive,
    record_change_tokens,
)
from skinray.batch.recorder import OutputRecorder
from skinray.batch.removals import mark_removed_files
from skinray.bundle import read_manifest
from skinray.cluster import has_cluster_address
from skinray.errors import InputError, SkinrayError, WorkerError
from skinray.escaping import mask_password
from skinray.results import DEFAULT_MAX_ERROR_FRACTION, ResultsWriter, RunSummary, iter_recent_summaries

logger = logging.getLogger(__name__)

# Up to this many files, starting Ray and its actors takes longer than they save.
MAX_FILES_IN_PROCESS = 8192

_MAX_THREADS = 16
# Runs that start within this time of one another are attempts at one night, as in deploy/systemd.
_RETRY_WINDOW = timedelta(hours=12)

ProgressCallback = Callable[[int, int], None]


def score_archive(
    archive: storage.Uri,
    model: storage.Uri,
    out: storage.Uri,
    *,
    workers: int | None = None,
    endpoint: str | None = None,
    max_error_share: float = DEFAULT_MAX_ERROR_FRACTION,
    retry_errors: bool = False,
    progress: ProgressCallback | None = None,
) -> RunSummary:
    """Bring the RESULTS at `out` up to date with `archive` under `model`, and return the run's summary.

    A run that fails keeps the rows that it stored, and gives the cause in the summary's `failure`. The options are
    those of `skinray score`. `progress` receives the number of finished files and the number of pending files.
    """
    archive_uri, model_uri, results_uri = map(storage.normalize_uri, (archive, model, out))
    _validate_options(workers, endpoint, max_error_share)
    resolved_archive_uri = storage.resolve_links(archive_uri)
    if resolved_archive_uri == storage.resolve_links(results_uri):
        raise InputError(f"{results_uri} is the archive: --out must be another location")

    try:
        manifest = storage.retry_on_transient_error(read_manifest)(model_uri)
        summary = RunSummary(
            archive=encode_uri(resolved_archive_uri),
            results=results_uri,
            model=model_uri,
            model_id=manifest.id,
            synthetic_model=manifest.synthetic,
            malignant_classes=manifest.malignant,
            benign_classes=manifest.benign,
        )
        if not storage.retry_on_transient_error(storage.exists)(archive_uri):
            raise InputError(f"the archive {archive_uri} does not exist")
        config = ScoringJobConfig(resolved_archive_uri, model_uri, manifest.id, manifest.image_size)
        client = None
        if endpoint is not None:
            from skinray.batch.endpoint_client import EndpointClient

            client = EndpointClient(endpoint, config, results_uri)
        writer = ResultsWriter(results_uri, manifest.id)
        opened_archive = open_archive(archive_uri, results_uri)
        non_images = NonImageCache(writer)
        listing = list_archive(opened_archive, writer, non_images, model_uri, retry_errors)
    except OSError as error:
        raise SkinrayError(f"scoring could not start: {error}") from error

    summary.skipped = listing.scored_count
    summary.not_images = listing.non_image_count
    for failure in listing.failures:
        summary.add_failure(failure)
    outputs = client.iter_outputs(listing.chunks, writer) if client else _score_chunks(listing, config, workers)
    recorder = OutputRecorder(writer, non_images, summary)
    try:
        with closing(outputs), closing(recorder):
            for output in outputs:
                recorder.record_output(output)
                if progress:
                    progress(recorder.file_count, listing.pending_count)
                if output.failures and not len(output.rows):
                    # In an outage this raises and ends the run, which would otherwise retry every file in turn.
                    storage.retry_on_transient_error(storage.exists)(archive_uri)
        non_images.save()
        summary.failure = (
            _update_archive_state(opened_archive, listing, recorder, writer, summary)
            or _check_unfetched_files(summary)
            or _check_error_fraction(opened_archive, listing, writer, summary, max_error_share)
        )
        writer.compact()
    except InputError:
        raise
    except (OSError, SkinrayError) as error:
        if isinstance(error, WorkerError):
            logger.error("%s", error.worker_traceback)
        summary.failure = mask_password(f"scoring stopped early, and the same command will complete it: {error}")

    summary.drift = recorder.drift.compute_drift(manifest)
    summary.seconds = (datetime.now(UTC) - summary.started_at).total_seconds()
    try:
        summary.save()
    except OSError as error:
        summary.failure = summary.failure or f"the run's summary could not be stored: {error}"
    return summary


def _validate_options(worker_count: int | None, endpoint: str | None, max_error_fraction: float) -> None:
    if not 0 <= max_error_fraction <= 1:
        raise InputError(f"--max-error-share must be between 0 and 1, not {max_error_fraction}")
    if worker_count is not None and endpoint is not None:
        raise InputError("--workers cannot be used with --endpoint, whose deployment has its own replicas")
    if worker_count is not None and worker_count < 1:
        raise InputError(f"--workers must be at least 1, not {worker_count}")


def _score_chunks(
    listing: Listing, config: ScoringJobConfig, worker_count: int | None
) -> Generator[BatchOutput, None, None]:
    """Yield the outputs of the pending files, scored on Ray or, if that would be slower, in this process."""
    if not listing.pending_count:
        return
    import joblib  # unlike the standard library, it respects a container's CPU quota

    core_count = joblib.cpu_count()
    # A private cluster that fits only one actor adds no parallelism, however many files there are.
    is_cluster_faster = listing.pending_count > MAX_FILES_IN_PROCESS and core_count >= 2 * CORES_PER_ACTOR
    if worker_count is None and not is_cluster_faster and not has_cluster_address():
        with closing(FileScorer(config, min(core_count, _MAX_THREADS))) as scorer:
            chunks_per_batch = max(scorer.batch_size // FILES_PER_CHUNK, 1)
            yield from scorer.iter_outputs(map(deserialize_files, batched(listing.chunks, chunks_per_batch)))
    else:
        from skinray.batch.ray_pipeline import score_on_ray

        yield from score_on_ray(listing.chunks, config, worker_count)


def _update_archive_state(
    archive: Archive, listing: Listing, recorder: OutputRecorder, writer: ResultsWriter, summary: RunSummary
) -> str | None:
    """Record which files have left `archive`, and the change tokens of the new ones. Return a failure, if any."""
    if summary.new + summary.skipped + summary.unfetched == 0 or has_no_files(archive.uri):
        return f"the archive {summary.archive} holds no accessible image: check that it is mounted"
    summary.missing_parts = writer.replace_missing_parts()
    removals = mark_removed_files(archive, listing, recorder.absent_uris, writer)
    summary.removed = removals.removed_count
    if storage.is_local(archive.uri):
        record_change_tokens(listing, writer, recorder.failed_uris)
    if removals.unmounted_directories:
        return (
            f"{removals.unmounted_directories[0]} held scored images and is now an empty mount point: "
            "mount it, or delete the directory if those images have left the archive"
        )
    return None


def _check_unfetched_files(summary: RunSummary) -> str | None:
    if summary.unfetched:
        return f"{summary.unfetched:,} of the files could not be fetched or decoded; the next run tries them again"
    return None


def _check_error_fraction(
    archive: Archive, listing: Listing, writer: ResultsWriter, summary: RunSummary, max_error_fraction: float
) -> str | None:
    """Return a failure if too many rows are errors, among this run's or among those since the last successful run.

    Without the second count, the retry of a failed run would skip its error rows and succeed.
    """
    limit = f"which is more than --max-error-share ({max_error_fraction:g})"
    if summary.errors > max_error_fraction * summary.new:
        return f"{summary.errors:,} of {summary.new:,} new files were unreadable, {limit}"

    status = writer.get_key_status(listing.uri_hashes)
    if not status.is_error.any():
        return None
    # New files supersede the failures of earlier nights, but not that of an earlier attempt at this night.
    since = (summary.started_at - _RETRY_WINDOW).timestamp() if summary.new else 0.0
    for earlier in iter_recent_summaries(writer.uri):
        if earlier.failure is None and earlier.model_id == summary.model_id and earlier.archive in archive.roots:
            since = max(since, earlier.finished_at.timestamp())
            break
    is_recent = status.scored_at > since * 1e6
    row_count = int(is_recent.sum())
    error_count = int((is_recent & status.is_error).sum())
    if error_count > max_error_fraction * row_count:
        return (
            f"{error_count:,} of the {row_count:,} files scored since the last successful run are unreadable, {limit}: "
            "repair or remove them, or accept them with one run with --max-error-share 1"
        )
    return None
