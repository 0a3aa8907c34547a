"""The schema of a sweep file, and its loader."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from skinray import storage
from skinray.config import (
    MetricName,
    Recipe,
    Settings,
    build_unknown_key_error,
    convert_validation_error,
    load_recipe,
    read_config_file,
)
from skinray.errors import InputError

MAX_TRIALS = 10_000

ConfigOverrides = dict[str, Any]
"""Values by dotted recipe key. A baseline may also name another recipe, under the key `recipe`."""


class SearchRange(Settings):
    """A closed interval of the search space, sampled on a logarithmic scale if `log` is set."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(f"`low` ({self.low}) must be below `high` ({self.high}), and above 0 with `log`")
        return self


class SweepConfig(Settings):
    """A sweep file. The field names are its keys, which docs/sweeps.md describes."""

    recipe: str
    set: ConfigOverrides = Field(default={})
    space: dict[str, SearchRange | Annotated[list[Any], Field(min_length=1)]] = Field(default={})
    baselines: dict[str, ConfigOverrides] = Field(default={})
    search: Literal["grid", "random", "optuna"] = "grid"
    seeds: list[int] = Field(default=[0, 1, 2, 3, 4], min_length=1)
    metric: MetricName = "balanced_accuracy"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    minutes: PositiveFloat | None = None
    stop_weak: bool = True
    workers: PositiveInt = 1
    concurrency: PositiveInt | None = None

    def build_recipe(self, overrides: ConfigOverrides, seed: int) -> Recipe:
        """Return the sweep's recipe with `set`, `overrides` and `seed` applied, in that order."""
        merged: ConfigOverrides = self.set | overrides | {"seed": seed}
        recipe_name = merged.pop("recipe", self.recipe)
        if recipe_name != self.recipe:
            # A baseline of another model kind inherits only the keys of `set` that its own recipe has.
            recipe_keys = dict(storage.flatten_settings(load_recipe(recipe_name).model_dump()))
            merged = {key: value for key, value in merged.items() if key in recipe_keys or key not in self.set}
        return load_recipe(recipe_name, merged)

    def iter_grid(self) -> Iterator[ConfigOverrides]:
        """Yield every combination of the values in `space`, which must hold only lists."""
        choices = [domain for domain in self.space.values() if isinstance(domain, list)]
        return (dict(zip(self.space, values, strict=True)) for values in product(*choices))

    def get_space_size(self) -> float:
        """Return the number of configurations in `space`, which is infinite if it has a range."""
        return math.prod(len(domain) if isinstance(domain, list) else math.inf for domain in self.space.values())


def load_sweep(name: str, overrides: Mapping[str, Any] | None = None) -> SweepConfig:
    """Load and validate the shipped sweep or YAML file `name`.

    Each key of `overrides` is a key of the sweep file, `space.KEY` for an entry of the search space, or a recipe key.
    A recipe key is fixed for all trials and removed from the search space.
    """
    fields = read_config_file(name, "sweep")
    for key in fields.keys() - SweepConfig.model_fields.keys():
        raise build_unknown_key_error(key, SweepConfig.model_fields)
    overrides = dict(overrides or {})
    fields |= {key: overrides.pop(key) for key in SweepConfig.model_fields if key in overrides}
    fixed = _flatten_section(fields.get("set"), "set")
    space = _flatten_section(fields.get("space"), "space")
    for key, value in overrides.items():
        if key.startswith("space."):
            space[key.removeprefix("space.")] = value
        elif "." in key or key in Recipe.model_fields:
            fixed[key] = value
            space.pop(key, None)
        else:
            raise build_unknown_key_error(key, [*SweepConfig.model_fields, *Recipe.model_fields])
    baselines = {
        baseline_name: _flatten_section(section, baseline_name)
        for baseline_name, section in _require_mapping(fields.get("baselines"), "baselines").items()
    }
    try:
        sweep = SweepConfig(**fields | {"set": fixed, "space": space, "baselines": baselines})
    except ValidationError as error:
        raise convert_validation_error(error) from None
    _validate_search(sweep)
    _validate_recipes(sweep)
    return sweep


def _validate_search(sweep: SweepConfig) -> None:
    """Raise InputError if the seeds, the search space and the budget of `sweep` are inconsistent."""
    if len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError(f"`seeds` lists a seed twice: {sweep.seeds}")
    if {"seed", "cache"} & set().union(sweep.space, sweep.set, *sweep.baselines.values()):
        raise InputError("a sweep sets `seed` and `cache` itself: list the seeds to repeat under `seeds`")
    if sweep.search == "grid" and math.isinf(sweep.get_space_size()):
        raise InputError("a grid needs a list of values for each key: for ranges, set `search` to random or optuna")
    has_budget = sweep.trials or sweep.minutes
    if not has_budget and sweep.get_space_size() * len(sweep.seeds) > MAX_TRIALS:
        raise InputError(f"`space` has over {MAX_TRIALS:,} trials: set a budget in `trials` or `minutes`")
    min_trials = len(sweep.seeds) * max(len(sweep.baselines), 1)
    if sweep.trials and sweep.trials < min_trials:
        raise InputError(f"a budget of {sweep.trials} trials is too small: the seeds and baselines need {min_trials}")


def _validate_recipes(sweep: SweepConfig) -> None:
    """Raise InputError if a seed, a baseline or a value in the search space of `sweep` gives an invalid recipe."""
    recipes = [sweep.build_recipe({}, seed) for seed in sweep.seeds]
    model_kind = recipes[0].model.kind
    if sweep.metric == "concept_auc" and model_kind != "mica":
        raise InputError(f"`metric` is concept_auc, which only MICA has, but the recipe's model is {model_kind}")
    for overrides in sweep.baselines.values():
        sweep.build_recipe(overrides, seed=0)
    for key, domain in sweep.space.items():
        for value in domain if isinstance(domain, list) else (domain.low, domain.high):
            sweep.build_recipe({key: value}, seed=0)


def _require_mapping(section: object, section_name: str) -> dict[str, Any]:
    """Return `section` as a dict, which is empty for None. Raise InputError for any other type."""
    if not isinstance(section, dict | None):
        raise InputError(f"`{section_name}` must be a mapping of `key: value` lines, not {section!r}")
    return section or {}


def _flatten_section(section: object, section_name: str) -> ConfigOverrides:
    """Return `section` with nested keys joined by dots. A mapping with the keys of a SearchRange is one value."""
    flattened: ConfigOverrides = {}
    for key, value in _require_mapping(section, section_name).items():
        if isinstance(value, dict) and not value.keys() & SearchRange.model_fields.keys():
            flattened |= {f"{key}.{subkey}": subvalue for subkey, subvalue in _flatten_section(value, key).items()}
        else:
            flattened[key] = value
    return flattened
