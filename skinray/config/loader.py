"""Loading recipes from YAML files and `KEY=VALUE` overrides."""

import difflib
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any, Literal

import yaml
from pydantic import ValidationError

from skinray import storage
from skinray.config.schema import (
    AugmentSettings,
    BlackBoxSettings,
    CausalProtoSettings,
    FineTuningSettings,
    MicaSettings,
    OptimizationConfig,
    Recipe,
    Settings,
    ShortcutSettings,
)
from skinray.errors import InputError

MAX_FILE_BYTES = 100_000
MAX_EXTENDS_DEPTH = 8

_SECTION_SCHEMAS: dict[str, type[Settings]] = {
    "train": OptimizationConfig,
    "stage2": OptimizationConfig,
    "augment": AugmentSettings,
    "shortcuts": ShortcutSettings,
    "fine_tuning": FineTuningSettings,
}
_MODEL_SCHEMAS: dict[str, type[Settings]] = {
    "causalproto": CausalProtoSettings,
    "mica": MicaSettings,
    "blackbox": BlackBoxSettings,
}
_SECTION_NAMES = {*_SECTION_SCHEMAS, "model"}


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return the shipped recipe or YAML file `name`, with the nested or dotted keys of `overrides` applied."""
    return build_recipe(_read_flat_recipe(name) | dict(storage.flatten_settings(overrides or {})))


def build_recipe(flat_settings: Mapping[str, Any]) -> Recipe:
    """Return the validated recipe for `flat_settings`, whose keys are dotted."""
    model_kind = str(flat_settings.get("model.kind")).lower()
    valid_keys = _list_valid_keys(model_kind)
    nested_settings: dict[str, Any] = {}
    for key, value in flat_settings.items():
        if key in _SECTION_NAMES:
            if value is None:
                continue
            raise InputError(f"`{key}` is a section: give its settings indented below it, or as {key}.KEY=VALUE")
        if key not in valid_keys:
            raise build_unknown_key_error(key, [*valid_keys, "extends"])
        section_name, _, field_name = key.rpartition(".")
        section = nested_settings.setdefault(section_name, {}) if section_name else nested_settings
        section[field_name] = value
    if model_kind not in _MODEL_SCHEMAS:
        raise InputError(f"a recipe needs `extends: NAME`, or `model.kind` set to one of {', '.join(_MODEL_SCHEMAS)}")
    nested_settings["model"]["kind"] = model_kind
    try:
        return Recipe.model_validate(nested_settings)
    except ValidationError as error:
        raise convert_validation_error(error) from None


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Return the lower-case key and the parsed YAML value of each `KEY=VALUE` string in `overrides`."""
    parsed = {}
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator:
            raise InputError(f"--set {override}: write it as KEY=VALUE")
        parsed[key.strip().lower()] = _parse_yaml(value, f"--set {override}")
    return parsed


def read_config_file(name: str, config_type: Literal["recipe", "sweep"]) -> dict[str, Any]:
    """Return the parsed YAML of the shipped `config_type` called `name`, or else of the path or URI `name`."""
    directory = resources.files("skinray").joinpath("configs", f"{config_type}s")
    shipped_files = {file.name.removesuffix(".yaml"): file for file in directory.iterdir()}
    shipped_file = shipped_files.get(name.lower())
    try:
        text = shipped_file.read_bytes() if shipped_file else storage.read_bytes(name)
    except FileNotFoundError:
        shipped_names = ", ".join(sorted(shipped_files))
        raise InputError(f"{name} is neither a file nor a shipped {config_type} ({shipped_names})") from None
    content = _parse_yaml(text, name)
    if not isinstance(content, dict):
        raise InputError(f"{name} is not a {config_type}: it must contain lines of the form `key: value`")
    return content


def build_unknown_key_error(key: str, valid_keys: Iterable[str]) -> InputError:
    """Return an error that names the unknown `key` and the most similar of `valid_keys`."""

    def compute_similarity(valid_key: str) -> float:
        # The last component counts separately, so that `epochs` suggests `train.epochs`.
        pairs = [(key, valid_key), (key.rpartition(".")[2], valid_key.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return InputError(f"unknown setting `{key}`; the nearest valid key is `{max(valid_keys, key=compute_similarity)}`")


def convert_validation_error(error: ValidationError) -> InputError:
    """Return an error that names the key and the value of the first failure in `error`."""
    failure = error.errors()[0]
    key = ".".join(str(part) for part in failure["loc"] if part not in _MODEL_SCHEMAS)
    message = failure["msg"].removeprefix("Value error, ")
    return InputError(f"setting `{key}` is {failure['input']!r}: {message}" if key else message)


def _list_valid_keys(model_kind: str) -> list[str]:
    """Return the dotted keys of a recipe for `model_kind`, or for any model if `model_kind` is unknown."""
    model_schemas = [_MODEL_SCHEMAS[model_kind]] if model_kind in _MODEL_SCHEMAS else _MODEL_SCHEMAS.values()
    sections = [*_SECTION_SCHEMAS.items(), *(("model", schema) for schema in model_schemas)]
    section_keys = [f"{name}.{key}" for name, schema in sections for key in schema.model_fields]
    return section_keys + [key for key in Recipe.model_fields if key not in _SECTION_NAMES]


def _read_flat_recipe(name: str, depth: int = 0) -> dict[str, Any]:
    """Return the dotted keys of the recipe `name`, merged over those of the recipe that it extends."""
    if depth > MAX_EXTENDS_DEPTH:
        raise InputError(f"{name}: `extends` forms a cycle, or is more than {MAX_EXTENDS_DEPTH} recipes deep")
    flat_settings = {}
    for key, value in storage.flatten_settings(read_config_file(name, "recipe")):
        if key in flat_settings:
            raise InputError(f"{name}: `{key}` is given twice")
        flat_settings[key] = value
    base_name = flat_settings.pop("extends", None)
    return flat_settings if base_name is None else _read_flat_recipe(str(base_name), depth + 1) | flat_settings


class _StrictLoader(yaml.SafeLoader):
    """Lower-cases keys, and rejects duplicate keys and aliases. A few lines of aliases can expand to gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node)).lower()
            if key in mapping:
                raise yaml.YAMLError(f"`{key}` is given twice (line {key_node.start_mark.line + 1})")
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


def _parse_yaml(text: bytes | str, source_name: str) -> Any:
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{source_name} is larger than {MAX_FILE_BYTES:,} bytes")
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{source_name} is not valid YAML: {' '.join(str(error).split())}") from None
