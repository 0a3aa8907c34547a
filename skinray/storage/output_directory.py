"""Ownership of an output directory: a command writes only to one that is empty or holds its own kind of output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from skinray.errors import InputError
from skinray.storage.format_version import check_format_version
from skinray.storage.local import is_temporary_name
from skinray.storage.lock import lock_directory
from skinray.storage.operations import get_file_info, list_names, read_json, write_json
from skinray.storage.uri import Uri, join, normalize_uri

MARKER_FORMAT_VERSION = 1

# What operating systems and file servers create in an otherwise empty directory, in lower case.
_SYSTEM_NAMES = {
    "#recycle",
    "#snapshot",
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "desktop.ini",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
_MAX_REPORTED_CHANGES = 3


@dataclass(frozen=True)
class OutputKind:
    """How to recognise the output directory of one command.

    Attributes:
        name: What messages call the output, such as "training run".
        marker_name: The file whose presence identifies the output. None if there is no such file.
        is_own_output: Decides about a non-empty directory that lacks the marker, given its URI and its names.
    """

    name: str
    marker_name: str | None = None
    is_own_output: Callable[[str, list[str]], bool] | None = None


def list_output_names(uri: Uri) -> list[str]:
    """Return the sorted names in `uri`, except hidden, temporary and system files. The lock file is hidden."""
    return [
        name
        for name in list_names(uri)
        if not (name.startswith(".") or is_temporary_name(name) or name.lower() in _SYSTEM_NAMES)
    ]


def check_output_directory(uri: Uri, kind: OutputKind) -> None:
    """Raise InputError unless `uri` is absent, empty, or holds an output of `kind`. Writes nothing."""
    uri = normalize_uri(uri)
    names = list_output_names(uri)
    if not names:
        if get_file_info(uri):
            raise InputError(f"{uri} is a file: --out must be a new or empty directory")
    elif kind.marker_name not in names and not (kind.is_own_output and kind.is_own_output(uri, names)):
        raise InputError(
            f"{uri} is not empty: it holds other files, such as {names[0]}; "
            f"choose a new or empty directory for the {kind.name}"
        )


@contextmanager
def lock_output_directory(uri: Uri, kind: OutputKind) -> Iterator[str]:
    """Check `uri` with `check_output_directory`, hold its exclusive lock for the block, and yield the normalized URI.

    A refused command changes nothing. Do every write and all cleanup inside the block. A directory that this call
    created is removed if the block leaves it empty.
    """
    uri = normalize_uri(uri)
    check_output_directory(uri, kind)
    with lock_directory(uri):
        # The previous holder may have written since the first check.
        check_output_directory(uri, kind)
        yield uri


def initialize_output_directory(uri: Uri, kind: OutputKind, fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Write the marker of `kind` with `fields`, unless it exists, and return the stored marker. Hold the lock."""
    assert kind.marker_name is not None
    marker_uri = join(uri, kind.marker_name)
    try:
        marker: dict[str, Any] = read_json(marker_uri)
    except FileNotFoundError:
        marker = {"format_version": MARKER_FORMAT_VERSION, **(fields or {})}
        write_json(marker_uri, marker)
    check_format_version(marker_uri, marker, kind.name, MARKER_FORMAT_VERSION)
    return marker


def initialize_resumable_directory(
    uri: Uri,
    kind: OutputKind,
    dataset_id: str,
    settings: Mapping[str, Any],
    validate_settings: Callable[[dict[str, Any]], Mapping[str, Any]],
) -> None:
    """Record `dataset_id` and `settings` in the marker, or raise InputError if it records others. Hold the lock.

    `validate_settings` converts stored settings to the current schema, so that a setting added since they were stored
    has its default. It raises ValueError, KeyError or InputError if they are invalid.
    """
    uri = normalize_uri(uri)
    marker = initialize_output_directory(uri, kind, {"dataset_id": dataset_id, "settings": settings})
    try:
        stored_dataset_id = marker["dataset_id"]
        stored_settings = validate_settings(marker["settings"])
    except (ValueError, KeyError, TypeError, InputError) as error:
        raise InputError(f"{uri} holds a {kind.name} that this skinray can't read: choose another --out") from error
    if stored_dataset_id != dataset_id:
        raise InputError(f"{uri} holds a {kind.name} on another dataset ({stored_dataset_id}): choose another --out")
    if changes := _describe_changes(stored_settings, settings):
        summary = "; ".join(changes[:_MAX_REPORTED_CHANGES])
        raise InputError(f"{uri} holds a {kind.name} with other settings ({summary}): choose another --out")


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of the nested `settings`."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe_changes(stored_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    stored = dict(flatten_settings(stored_settings))
    current = dict(flatten_settings(settings))
    return [
        f"{key} was {stored.get(key, 'not set')} and is now {current.get(key, 'not set')}"
        for key in stored | current
        if stored.get(key) != current.get(key)
    ]
