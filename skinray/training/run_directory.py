"""A RUN: the output directory in which one recipe is trained on one dataset, and from which it resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from skinray import storage
from skinray.bundle import MANIFEST_FILE, RUN_BUNDLE_DIRECTORY
from skinray.config import Recipe
from skinray.errors import InputError
from skinray.training.loop import DivergenceError

RUN_FILE = "run.json"
RUN_OUTPUT = storage.OutputKind("training run", marker_name=RUN_FILE)


@dataclass(frozen=True)
class RunDirectory:
    uri: str

    @property
    def bundle_uri(self) -> str:
        return storage.join(self.uri, RUN_BUNDLE_DIRECTORY)

    @property
    def scratch_uri(self) -> str:
        """The directory that is deleted when the run has finished."""
        return storage.join(self.uri, "_work")

    @property
    def default_cache_uri(self) -> str:
        return storage.join(self.scratch_uri, "cache")

    @property
    def checkpoint_uri(self) -> str:
        return storage.join(self.scratch_uri, "checkpoints")

    @property
    def status_uri(self) -> str:
        return storage.join(self.scratch_uri, "status.json")

    @property
    def failure_marker_uri(self) -> str:
        """The file that marks a run that cannot be resumed, so that the next command may replace it."""
        return storage.join(self.scratch_uri, "failed")

    def is_finished(self) -> bool:
        return storage.exists(storage.join(self.bundle_uri, MANIFEST_FILE))


@contextmanager
def open_run_directory(uri: storage.Uri, recipe: Recipe, dataset_id: str) -> Iterator[RunDirectory]:
    """Lock `uri` for the block as the run of `recipe` on `dataset_id`. A refused call changes nothing.

    If the block diverges, or fails on bad input before its first checkpoint, a corrected command may use the directory.
    """
    with storage.lock_output_directory(uri, RUN_OUTPUT) as run_uri:
        run = RunDirectory(run_uri)
        run_file_uri = storage.join(run_uri, RUN_FILE)
        is_new = not storage.exists(run_file_uri)
        if storage.exists(run.failure_marker_uri):
            # The feature cache stays: its keys cover everything that its files depend on.
            storage.remove(run.checkpoint_uri)
            storage.remove(run_file_uri)
        storage.initialize_resumable_directory(
            run_uri, RUN_OUTPUT, dataset_id, _dump_settings(recipe), _validate_stored_settings
        )
        storage.remove(run.failure_marker_uri)
        try:
            yield run
        except DivergenceError:
            storage.write_bytes(run.failure_marker_uri, b"")
            raise
        except InputError:
            has_progress = run.is_finished() or storage.list_names(run.checkpoint_uri)
            if not has_progress and is_new:
                storage.remove(run.scratch_uri)
                storage.remove(run_file_uri)
            elif not has_progress:
                storage.write_bytes(run.failure_marker_uri, b"")
            raise


def _dump_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that decide what `recipe` learns."""
    return recipe.model_dump(exclude={"cache"})


def _validate_stored_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return _dump_settings(Recipe.model_validate(settings))
