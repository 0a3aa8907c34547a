"""The output directory of `prepare`. Only files whose names `prepare` generates are ever deleted from it.

Shard names contain the dataset id and the summary is written last. An earlier dataset therefore stays intact until the
new one is complete, and an interrupted run leaves nothing new that can be opened.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from skinray import storage
from skinray.datasets import REPORT_FILE, SUMMARY_FILE, DataQualityReport, Dataset, DatasetSummary
from skinray.errors import InputError

_STAGING_DIRECTORY = "_skinray-staging"
_SHARD_NAME = re.compile(r"(train|val|test)-\d{5}-[0-9a-f]{8}\.parquet")


def _holds_dataset(uri: str, names: list[str]) -> bool:
    return _STAGING_DIRECTORY in names or (SUMMARY_FILE in names and any(map(_SHARD_NAME.fullmatch, names)))


_OUTPUT_KIND = storage.OutputKind("dataset", is_own_output=_holds_dataset)


def get_shard_name(split: str, index: int, dataset_id: str) -> str:
    return f"{split}-{index:05d}-{dataset_id[:8]}.parquet"


def check_dataset_directory(uri: str) -> None:
    """Raise InputError unless `uri` is absent, empty, or holds a dataset and no other Parquet file."""
    storage.check_output_directory(uri, _OUTPUT_KIND)
    for name in storage.list_output_names(uri):
        if name.endswith(".parquet") and not _SHARD_NAME.fullmatch(name):
            raise InputError(f"{uri} holds {name}, which would be read as part of the dataset: move it elsewhere")


@dataclass(frozen=True)
class DatasetDirectory:
    uri: str

    @property
    def staging_uri(self) -> str:
        return storage.join(self.uri, _STAGING_DIRECTORY)

    def commit(self, summary: DatasetSummary, report: DataQualityReport) -> None:
        """Write `report` and then `summary`, which makes its shards the current dataset."""
        storage.write_json(storage.join(self.uri, REPORT_FILE), report.model_dump())
        storage.write_json(storage.join(self.uri, SUMMARY_FILE), summary.model_dump())

    def remove_stale_files(self) -> None:
        """Delete the staging directory, temporary files, and the shards that the summary does not list."""
        names = storage.list_names(self.uri)
        # A summary that this version cannot read may be in a newer format, and its shards must stay.
        with suppress(InputError):
            current_shards = Dataset.open(self.uri).summary.shards if SUMMARY_FILE in names else []
            for name in set(names) - {shard.name for shard in current_shards}:
                if _SHARD_NAME.fullmatch(name) or storage.is_temporary_name(name):
                    storage.remove(storage.join(self.uri, name))
        storage.remove(self.staging_uri)


@contextmanager
def lock_dataset_directory(uri: str) -> Iterator[DatasetDirectory]:
    """Hold the output-directory lock on `uri`, and remove stale files however the block ends."""
    with storage.lock_output_directory(uri, _OUTPUT_KIND):
        directory = DatasetDirectory(uri)
        # By this file a rerun recognises the directory of a killed run.
        storage.write_bytes(storage.join(directory.staging_uri, "_started"), b"")
        try:
            yield directory
        finally:
            # Stale files are harmless, and a failure here must not mask the exception that ended the block.
            with suppress(OSError):
                directory.remove_stale_files()
