"""Fetching an archive's files, and the outcomes of a file other than a prediction."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from skinray import images, storage
from skinray.batch.archive import encode_uri
from skinray.errors import InputError
from skinray.images import ImageError, TransientDecodeError
from skinray.results import SCHEMA, DriftAccumulator, FailureKind, FetchFailure, ImageSource, Result, make_error_result
from skinray.storage import FileInfo


class FetchedFile(NamedTuple):
    source: ImageSource
    data: bytes


class SkippedFile(NamedTuple):
    """A file that is not an image and is not named like one."""

    file: FileInfo


@dataclass
class BatchOutput:
    """The outcomes of a batch of files.

    Attributes:
        rows: Rows that are yet to be committed.
        stored_statuses: The status of each row that a deployment has stored, or None if it was already stored.
        device: The device that ran the model.
    """

    rows: pa.Table = field(default_factory=SCHEMA.empty_table)
    stored_statuses: list[str | None] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    failures: list[FetchFailure] = field(default_factory=list)
    drift: DriftAccumulator = field(default_factory=DriftAccumulator)
    device: str | None = None


def fetch_file(file: FileInfo, model_id: str) -> FetchedFile | Result | SkippedFile | FetchFailure:
    """Read `file`, with retries. A file that is too large to read gives an error row of `model_id`, or is skipped."""
    uri = encode_uri(file.uri)
    try:
        image_file = storage.retry_on_transient_error(images.read_image_file)(file)
    except ImageError as error:
        return classify_decode_error(file, ImageSource(uri, file.version, None), model_id, error)
    except FileNotFoundError:
        return FetchFailure(uri, "it was deleted during the run", FailureKind.DELETED)
    except storage.ArchivedObjectError as error:
        return FetchFailure(uri, str(error), FailureKind.ARCHIVED_OBJECT)
    except (OSError, InputError) as error:
        return FetchFailure(uri, encode_uri(getattr(error, "strerror", None) or str(error)))
    # The listing may have added a suffix to the version. If the file has changed since, its new version applies.
    version = file.version if image_file.info.change_token == file.change_token else image_file.info.version
    return FetchedFile(ImageSource(uri, version, image_file.sha256), image_file.data)


def classify_decode_error(
    file: FileInfo, source: ImageSource, model_id: str, error: ImageError
) -> Result | SkippedFile | FetchFailure:
    """Return the outcome of `file`, whose decoding raised `error`. Only a fault of the file itself gives a row."""
    if isinstance(error, TransientDecodeError):
        return FetchFailure(source.uri, str(error), FailureKind.DECODER_UNAVAILABLE)
    if images.is_non_image_file(file.uri, error):
        return SkippedFile(file)
    return make_error_result(source, model_id, error)
