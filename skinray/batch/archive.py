"""The location of an archive, and the other paths under which RESULTS may have recorded its files."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from skinray import storage
from skinray.errors import InputError
from skinray.results import iter_recent_summaries

_REGISTRY_NAME = "_archives.json"


class Alias(NamedTuple):
    """Files at or below `root` may have rows whose URIs start with `alias_root` instead."""

    root: str
    alias_root: str

    def translate_uri(self, uri: str) -> str:
        """Return the other spelling of `uri`, or `uri` itself if it is not below `root`."""
        return self.alias_root + uri.removeprefix(self.root) if is_within(uri, self.root) else uri


@dataclass(frozen=True)
class Archive:
    """An archive's `uri` with symbolic links resolved, its `aliases`, and the other archives in the same RESULTS."""

    uri: str
    aliases: list[Alias]
    other_roots: list[str]

    @property
    def roots(self) -> list[str]:
        """The prefixes of the `uri` column that refer to this archive."""
        return [encode_uri(self.uri), *(alias.alias_root for alias in self.aliases)]


def open_archive(given_uri: str, results_uri: str) -> Archive:
    """Return the archive at `given_uri`, and register it in the RESULTS at `results_uri`."""
    uri = storage.resolve_links(given_uri)
    root = encode_uri(uri)
    known_roots = _register_archive(root, results_uri)
    aliases = []
    other_roots = []
    for known_root in sorted({*known_roots, encode_uri(given_uri)}):
        if is_within(known_root, root):
            continue
        target = root if _is_same_directory(known_root, uri) else storage.resolve_links(known_root)
        if target != known_root and is_within(root, target):
            aliases.append(Alias(root, known_root + root.removeprefix(target)))
        elif is_within(target, root):
            aliases.append(Alias(target, known_root))
        elif not is_within(root, known_root):
            other_roots.append(known_root)
    return Archive(uri, aliases, other_roots)


def encode_uri(uri: str) -> str:
    """Return `uri` as RESULTS stores it. Parquet holds only UTF-8, while a file name on disk may be any bytes."""
    return uri if uri.isascii() else os.fsencode(uri).decode(errors="backslashreplace")


def is_within(uri: str, root: str) -> bool:
    """Return whether `uri` is `root` or lies below it."""
    return uri == root or uri.startswith(root.rstrip("/") + "/")


def has_no_files(uri: str) -> bool:
    """Return whether `uri` is absent or holds no file, as an unmounted mount point does."""
    return next(storage.walk(uri, on_failure=lambda _: None), None) is None


@storage.retry_on_transient_error
def _register_archive(root: str, results_uri: str) -> list[str]:
    """Add `root` to the list of archives that were scored into `results_uri`, and return that list."""
    registry_uri = storage.join(results_uri, _REGISTRY_NAME)
    stored_roots = None
    with suppress(FileNotFoundError, InputError):
        stored_roots = storage.read_json(registry_uri)
    if isinstance(stored_roots, list):
        roots = list(stored_roots)
    else:
        roots = sorted({summary.archive for summary in iter_recent_summaries(results_uri)})
    if not any(is_within(root, known_root) for known_root in roots):
        roots.append(root)
    if roots != stored_roots:
        storage.write_json(registry_uri, roots)
    return roots


def _is_same_directory(first_uri: str, second_uri: str) -> bool:
    """Return whether two local paths name one directory, as a bind mount and its source do."""
    with suppress(OSError):
        return os.path.samefile(first_uri, second_uri)
    return False
