"""The summary of a scoring run, as it is printed and stored."""

import enum
import logging
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel, Field, ValidationError, computed_field

from skinray import storage
from skinray.results.drift import Drift

logger = logging.getLogger(__name__)

DEFAULT_MAX_ERROR_FRACTION = 0.5

_DIRECTORY_NAME = "_runs"
_MAX_STORED_FAILURES = 10_000
_MAX_PRINTED_FAILURES = 5
_READER_THREADS = 8


class FailureKind(enum.StrEnum):
    # These fail the run.
    FETCH_FAILED = "fetch_failed"
    DECODER_UNAVAILABLE = "decoder_unavailable"
    # A retry does not change these, so they are only listed.
    UNREADABLE_DIRECTORY = "unreadable_directory"
    DANGLING_LINK = "dangling_link"
    ARCHIVED_OBJECT = "archived_object"
    DELETED = "deleted"

    @property
    def fails_run(self) -> bool:
        return self in (FailureKind.FETCH_FAILED, FailureKind.DECODER_UNAVAILABLE)


@dataclass(frozen=True)
class FetchFailure:
    """A file or directory that gets no row, so that the next run tries it again. `cause` is a message."""

    uri: str
    cause: str
    kind: FailureKind = FailureKind.FETCH_FAILED


class RunSummary(BaseModel):
    """The field names are those of the stored JSON, which docs/results.md describes."""

    format_version: int = 1
    archive: str
    results: str
    model: str
    model_id: str
    synthetic_model: bool
    malignant_classes: list[str] = []
    benign_classes: list[str] = []
    device: str | None = None
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds: float = 0.0
    new: int = 0
    abstained: int = 0
    errors: int = 0
    skipped: int = 0
    removed: int = 0
    not_images: int = 0
    unfetched: int = 0
    unfetched_files: list[FetchFailure] = []
    inaccessible: int = 0
    inaccessible_files: list[FetchFailure] = []
    missing_parts: list[str] = []
    drift: Drift = Drift()
    failure: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def images_per_second(self) -> float:
        return round(self.new / self.seconds, 2) if self.seconds else 0.0

    @property
    def finished_at(self) -> datetime:
        return self.started_at + timedelta(seconds=self.seconds)

    def add_failure(self, failure: FetchFailure) -> None:
        """Count `failure` as unfetched or as inaccessible, and list it unless the list is full."""
        if failure.kind.fails_run:
            self.unfetched += 1
            failures = self.unfetched_files
        else:
            self.inaccessible += 1
            failures = self.inaccessible_files
        if len(failures) < _MAX_STORED_FAILURES:
            failures.append(failure)

    def save(self) -> None:
        """Write the summary into its RESULTS."""
        name = f"_{self.started_at:%Y%m%dT%H%M%S.%fZ}-{uuid.uuid4().hex[:8]}.json"
        write_json = storage.retry_on_transient_error(storage.write_json)
        write_json(storage.join(self.results, _DIRECTORY_NAME, name), self.model_dump(mode="json"))

    def __str__(self) -> str:
        lines = [
            f"{self.new:,} new ({self.abstained:,} abstained, {self.errors:,} errors) "
            f"in {self.seconds:,.1f} s, {self.images_per_second:,.1f} images/s"
            + (f" on {self.device}" if self.device else ""),
            f"{self.skipped:,} skipped as already scored, {self.not_images:,} skipped as not images, "
            f"{self.unfetched:,} not fetched, {self.inaccessible:,} inaccessible, {self.removed:,} left the archive",
        ]
        for kind in FailureKind:
            label = "not fetched" if kind.fails_run else kind.replace("_", " ")
            failures = [failure for failure in self.unfetched_files + self.inaccessible_files if failure.kind is kind]
            lines += [f"  {label}: {failure.uri}: {failure.cause}" for failure in failures[:_MAX_PRINTED_FAILURES]]
        lines += [
            f"{uri} was missing: its files in this archive were scored again, and its other rows are lost"
            for uri in self.missing_parts[:_MAX_PRINTED_FAILURES]
        ]
        if measures := [f"{name.replace('_', ' ')} {value:.2f}" for name, value in self.drift if value is not None]:
            lines.append(f"Drift from the training data: {', '.join(measures)}")
        lines.append(f"Results of model {self.model_id}: {self.results}")
        if self.synthetic_model:
            lines.append("This model was trained on synthetic lesions, so its diagnoses mean nothing for real skin.")
        return "\n".join(map(_escape_control_characters, lines))


def iter_recent_summaries(results_uri: storage.Uri) -> Iterator[RunSummary]:
    """Yield the summary of each run into `results_uri`, newest first. A damaged one is skipped with a warning."""
    directory = storage.join(results_uri, _DIRECTORY_NAME)
    uris = [storage.join(directory, name) for name in reversed(storage.list_names(directory)) if name.endswith(".json")]
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        for start in range(0, len(uris), _READER_THREADS):
            yield from filter(None, pool.map(_read_summary, uris[start : start + _READER_THREADS]))


def read_summaries(results_uri: storage.Uri) -> list[RunSummary]:
    """Return the summary of each run into `results_uri`, oldest first."""
    return list(iter_recent_summaries(results_uri))[::-1]


def _read_summary(uri: str) -> RunSummary | None:
    try:
        return RunSummary.model_validate_json(storage.retry_on_transient_error(storage.read_bytes)(uri))
    except ValidationError:
        logger.warning("skipping the damaged run summary %s", uri)
        return None


def _escape_control_characters(text: str) -> str:
    """Return `text` with escapes for unprintable characters: a file name can hold terminal control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
