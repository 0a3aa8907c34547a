"""A sweep's output directory: the sampled configurations and the finished trials, from which the sweep resumes."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from skinray import storage
from skinray.config import Recipe
from skinray.datasets import Dataset
from skinray.tuning.sweep_config import ConfigOverrides, SweepConfig

SWEEP_FILE = "sweep.json"
CONFIGS_FILE = "settings.json"
TRIALS_DIRECTORY = "trials"
TRIALS_TABLE_FILE = "trials.parquet"
SWEEP_OUTPUT = storage.OutputKind("sweep", marker_name=SWEEP_FILE)

_BASELINE_PREFIX = "baseline "

TrialStatus = Literal["complete", "diverged", "failed"]
MetricValues = dict[str, float | None]
"""By metric name. None is a metric that the split leaves undefined."""


class TrialKey(NamedTuple):
    """The identity of a trial within its sweep."""

    config_index: int
    seed: int


class _StoredRecord(BaseModel):
    """A JSON record whose field aliases are the keys of the stored format."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class TrialConfig(_StoredRecord):
    """A baseline or a point of the search space. It is trained once for each seed."""

    index: int = Field(alias="number")
    name: str
    overrides: ConfigOverrides = Field(alias="changes")
    is_baseline: bool = Field(default=False, alias="baseline")
    is_pruned: bool = Field(default=False, alias="stopped")
    """Whether median pruning cancelled its remaining seeds."""


class TrialRecord(_StoredRecord):
    """The outcome of training one configuration with one seed."""

    config_index: int = Field(alias="setting")
    seed: int
    status: TrialStatus
    error: str | None = None
    seconds: float | None = None
    best_epoch: int | None = None
    validation_metrics: MetricValues = Field(default={}, alias="val")
    test_metrics: MetricValues | None = Field(default=None, alias="test")

    @property
    def key(self) -> TrialKey:
        return TrialKey(self.config_index, self.seed)


def read_trial_configs(sweep_uri: str) -> list[TrialConfig]:
    """Return the configurations sampled so far by the sweep in `sweep_uri`, in index order."""
    uri = storage.join(sweep_uri, CONFIGS_FILE)
    return [TrialConfig.model_validate(fields) for fields in storage.read_json(uri)] if storage.exists(uri) else []


@dataclass(frozen=True)
class TrialStore:
    """Reads and writes the state of `sweep` on `dataset`, in the output directory `uri`."""

    uri: str
    sweep: SweepConfig
    dataset: Dataset

    @property
    def scratch_uri(self) -> str:
        """The directory of temporary files, which is deleted when the sweep finishes."""
        return storage.join(self.uri, "_work")

    @property
    def cache_uri(self) -> str:
        return storage.join(self.scratch_uri, "cache")

    @property
    def _failure_marker_uri(self) -> str:
        return storage.join(self.scratch_uri, "failed")

    def get_checkpoint_uri(self, config_index: int, seed: int | None = None) -> str:
        """Return the checkpoint directory of one trial, or with no `seed` that of all seeds of the configuration."""
        return storage.join(self.scratch_uri, "checkpoints", str(config_index), "" if seed is None else str(seed))

    def initialize(self) -> bool:
        """Create the sweep file if there is none, and return whether it was created. The caller holds the lock.

        Raises InputError if the file records another dataset or other settings. The settings include the resolved
        recipes, because a recipe file can be edited between two runs.
        """
        if storage.exists(self._failure_marker_uri):
            # The feature cache stays valid, because its keys cover the dataset and the recipe.
            for name in (CONFIGS_FILE, TRIALS_TABLE_FILE, SWEEP_FILE):
                storage.remove(storage.join(self.uri, name))
        is_new = not storage.exists(storage.join(self.uri, SWEEP_FILE))
        settings = self.sweep.model_dump(mode="json", exclude={"concurrency"})
        settings["recipe"] = self.sweep.build_recipe({}, seed=0).model_dump()
        for name, overrides in self.sweep.baselines.items():
            settings[_BASELINE_PREFIX + name] = self.sweep.build_recipe(overrides, seed=0).model_dump()
        storage.initialize_resumable_directory(
            self.uri, SWEEP_OUTPUT, self.dataset.summary.id, settings, _validate_stored_settings
        )
        storage.remove(self._failure_marker_uri)
        return is_new

    def mark_as_failed(self) -> None:
        """Record that no trial completed, so that a command with corrected settings may use the directory."""
        storage.write_bytes(self._failure_marker_uri, b"")

    def delete_sweep(self) -> None:
        """Delete the files of a sweep that has no finished trial."""
        storage.remove(self.scratch_uri)
        for name in (TRIALS_DIRECTORY, CONFIGS_FILE, SWEEP_FILE):
            storage.remove(storage.join(self.uri, name))

    def read_configs(self) -> list[TrialConfig]:
        return read_trial_configs(self.uri)

    def write_configs(self, configs: list[TrialConfig]) -> None:
        storage.write_json(storage.join(self.uri, CONFIGS_FILE), [config.model_dump() for config in configs])

    def read_trials(self) -> list[TrialRecord]:
        """Return the records of all finished trials, sorted by key."""
        directory = storage.join(self.uri, TRIALS_DIRECTORY)
        uris = [storage.join(directory, name) for name in storage.list_names(directory) if name.endswith(".json")]
        return sorted((TrialRecord.model_validate(storage.read_json(uri)) for uri in uris), key=lambda trial: trial.key)

    def read_trial(self, key: TrialKey) -> TrialRecord | None:
        """Return the record of trial `key`, or None if that trial has not finished."""
        uri = self._get_trial_uri(key)
        return TrialRecord.model_validate(storage.read_json(uri)) if storage.exists(uri) else None

    def write_trial(self, trial: TrialRecord) -> None:
        storage.write_json(self._get_trial_uri(trial.key), trial.model_dump())

    def delete_trial(self, key: TrialKey) -> None:
        """Delete the record of trial `key`, so that resuming the sweep runs the trial again."""
        storage.remove(self._get_trial_uri(key))

    def _get_trial_uri(self, key: TrialKey) -> str:
        return storage.join(self.uri, TRIALS_DIRECTORY, f"{key.config_index}-{key.seed}.json")


def _validate_stored_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` of a sweep file with each recipe in the current schema, so newer keys have defaults."""
    recipe_keys = [key for key in settings if key == "recipe" or key.startswith(_BASELINE_PREFIX)]
    return settings | {key: Recipe.model_validate(settings[key]).model_dump() for key in recipe_keys}
