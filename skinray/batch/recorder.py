"""Committing the outputs of a scoring run, and counting them in its summary."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from skinray.batch.archive import encode_uri
from skinray.batch.fetch import BatchOutput
from skinray.batch.listing import NonImageCache
from skinray.errors import InputError
from skinray.results import CommitOutcome, DriftAccumulator, FailureKind, FetchFailure, ResultsWriter, RunSummary

logger = logging.getLogger(__name__)

COMMIT_INTERVAL_SECONDS = 2.0


class OutputRecorder:
    """Commits rows at most every `COMMIT_INTERVAL_SECONDS`, and counts each in `summary` once it is stored.

    Attributes:
        file_count: The number of files in all outputs so far.
        absent_uris: The files that were deleted during the run or hold no image, and so should have no current row.
        failed_uris: The files that need a row but got none.
    """

    def __init__(self, writer: ResultsWriter, non_images: NonImageCache, summary: RunSummary) -> None:
        self._writer = writer
        self._non_images = non_images
        self._summary = summary
        self._uncommitted_tables: list[pa.Table] = []
        self._last_commit_time = time.monotonic()
        self._compaction_pool = ThreadPoolExecutor(1)
        self._compaction: Future[None] | None = None
        self._devices: set[str] = set()
        self.drift = DriftAccumulator()
        self.file_count = 0
        self.absent_uris: list[str] = []
        self.failed_uris: set[str] = set()

    def record_output(self, output: BatchOutput) -> None:
        self.file_count += len(output.rows) + len(output.stored_statuses) + len(output.skipped) + len(output.failures)
        self.drift.merge(output.drift)
        if output.device:
            self._devices.add(output.device)
            self._summary.device = ", ".join(sorted(self._devices))
        self._count_statuses(output.stored_statuses)
        for failure in output.failures:
            self._record_failure(failure)
        for skipped in output.skipped:
            self._summary.not_images += 1
            self._non_images.add(skipped.file)
            self.absent_uris.append(encode_uri(skipped.file.uri))
        if len(output.rows):
            self._uncommitted_tables.append(output.rows)
        if time.monotonic() - self._last_commit_time >= COMMIT_INTERVAL_SECONDS:
            self._commit_rows()
            if self._compaction is None or self._compaction.done():
                self._compaction = self._compaction_pool.submit(self._compact_if_needed)

    def close(self) -> None:
        """Commit the remaining rows, and wait for a compaction that is in progress."""
        with self._compaction_pool:
            self._commit_rows()

    def _commit_rows(self) -> None:
        if not self._uncommitted_tables:
            return
        rows = pa.concat_tables(self._uncommitted_tables)
        self._uncommitted_tables = []
        outcomes = self._writer.commit(rows)
        statuses = []
        for uri, status, outcome in zip(rows["uri"].to_pylist(), rows["status"].to_pylist(), outcomes, strict=True):
            if outcome is CommitOutcome.CONFLICT:
                self._record_failure(FetchFailure(uri, "its content changed during the run"))
            else:
                statuses.append(status if outcome is CommitOutcome.ADDED else None)
        self._count_statuses(statuses)
        self._last_commit_time = time.monotonic()

    def _compact_if_needed(self) -> None:
        try:
            self._writer.compact_if_needed()
        except (OSError, InputError) as error:
            logger.info("Compaction failed, and is tried again at the end of the run: %s", error)

    def _record_failure(self, failure: FetchFailure) -> None:
        self._summary.add_failure(failure)
        self.failed_uris.add(failure.uri)
        if failure.kind is FailureKind.DELETED:
            self.absent_uris.append(failure.uri)

    def _count_statuses(self, statuses: Sequence[str | None]) -> None:
        """Count stored rows by their `statuses`. None stands for a row that was already stored."""
        self._summary.skipped += statuses.count(None)
        self._summary.new += len(statuses) - statuses.count(None)
        self._summary.abstained += statuses.count("abstained")
        self._summary.errors += statuses.count("error")
