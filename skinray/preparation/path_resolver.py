"""Resolves a table's image column, including paths and URLs that were written on another machine.

Such a path is matched by its end: `/kaggle/input/set/mel/1.jpg` is the local `mel/1.jpg`, and `/kaggle/input/set/` is
its remote prefix. File names often repeat across directories, so a row whose file is absent must not take a file of the
same name. A match therefore counts only if no other row has shown a shorter remote prefix of the same path.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from skinray import images, storage
from skinray.errors import InputError
from skinray.preparation.file_index import AmbiguousFileError, FileIndex, get_path_forms, normalize_path

# The start of a path that is not relative to the image directory.
_NOT_BELOW_ROOT = re.compile(r"/|~/|\.\./|[a-z]:/|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LABEL_STUDIO_LOCAL_FILE = re.compile(r"\?(?:.*&)?d=([^&]+)")
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"(/upload/(?:\d+/)?)[0-9a-f]{8}-")


class UnresolvedReferenceError(InputError):
    """Wraps the `error` that `reference` caused, so that the caller can name its row."""

    def __init__(self, reference: str, error: InputError) -> None:
        super().__init__(str(error))
        self.reference = reference


@dataclass(frozen=True)
class _SuffixMatch:
    remote_prefix: str
    local_paths: list[str]


def resolve_references(references: Iterable[str], index: FileIndex) -> tuple[dict[str, str], dict[str, str]]:
    """Return the URIs of the `references` that are correct as written, and of those that match a file by suffix."""
    uris: dict[str, str] = {}
    unresolved: list[str] = []
    first_error: UnresolvedReferenceError | None = None
    for reference in dict.fromkeys(references):
        try:
            uri = index.find_image(reference)
        except AmbiguousFileError as error:
            raise UnresolvedReferenceError(reference, error) from None
        except InputError as error:  # an http:// URL or a forbidden directory, of which there may be a local copy
            first_error = first_error or UnresolvedReferenceError(reference, error)
            uri = None
        if uri:
            uris[reference] = uri
        else:
            unresolved.append(reference)

    relocated = _relocate_references(unresolved, uris, index) if unresolved else {}
    if first_error and not relocated:
        raise first_error
    return uris, relocated


def _relocate_references(references: list[str], resolved: dict[str, str], index: FileIndex) -> dict[str, str]:
    """Match `references` by suffix. `resolved` holds the table's other references, which are correct as written."""
    local_prefixes = {normalize_path(index.get_uri("")), *map(_get_local_prefix, resolved)}
    candidates = [
        reference
        for reference in references
        if local_prefixes.isdisjoint(_iter_prefixes(next(_iter_spellings(reference))))
    ]
    if not candidates:
        return {}
    paths_by_suffix = _index_by_suffix(index)
    matches = {reference: match for reference in candidates if (match := _match_suffix(reference, paths_by_suffix))}
    remote_prefixes = {match.remote_prefix for match in matches.values()}

    taken_uris = set(resolved.values())
    references_by_uri: dict[str, str] = {}
    for reference, match in matches.items():
        if not remote_prefixes.isdisjoint(_iter_prefixes(match.remote_prefix[:-1])):
            continue
        if len(match.local_paths) > 1:
            raise UnresolvedReferenceError(reference, AmbiguousFileError(reference, match.local_paths))
        uri = index.get_uri(match.local_paths[0])
        if uri not in taken_uris and (other := references_by_uri.setdefault(uri, reference)) != reference:
            error = InputError(f"{other!r} and {reference!r} both match {uri}: correct the paths, or --images")
            raise UnresolvedReferenceError(reference, error)
    return {reference: uri for uri, reference in references_by_uri.items()}


def _get_local_prefix(reference: str) -> str:
    """Return the prefix under which paths are on this machine, given a `reference` that is correct as written."""
    path = next(_iter_spellings(reference))
    return list(_iter_prefixes(path))[-2:][0] if _NOT_BELOW_ROOT.match(path) else ""


def _iter_prefixes(path: str) -> Iterator[str]:
    """Yield the directory prefixes of `path`, shortest first. That of a relative path is ""."""
    if path and not _NOT_BELOW_ROOT.match(path):
        yield ""
    for separator in re.finditer("/", path):
        yield path[: separator.end()]


def _iter_spellings(reference: str) -> Iterator[str]:
    """Yield the normalized paths that `reference` may stand for, most literal first."""
    if local_file := _LABEL_STUDIO_LOCAL_FILE.search(reference):
        path = f"label-studio://{unquote(local_file[1])}"
    elif storage.is_uri(reference):
        path = re.sub(r"(?i)^(https?://[^?#]*).*", r"\1", reference)
    else:
        path = reference
    for spelling in (path, unquote(path), _LABEL_STUDIO_UPLOAD_PREFIX.sub(r"\1", unquote(path))):
        yield normalize_path(spelling.replace("\\", "/"))


def _index_by_suffix(index: FileIndex) -> dict[str, list[str]]:
    paths_by_suffix = defaultdict(list)
    for path in index.file_sizes:
        if not images.is_system_file(path):
            for form in get_path_forms(normalize_path(path)):
                components = form.split("/")
                for start in range(len(components)):
                    paths_by_suffix["/".join(components[start:])].append(path)
                paths_by_suffix[f"/{form}"].append(path)  # a key for the whole path, as opposed to a suffix
    return paths_by_suffix


def _match_suffix(reference: str, paths_by_suffix: dict[str, list[str]]) -> _SuffixMatch | None:
    """Return the files that share the longest suffix with `reference`.

    A relative path or a web URL must end in a file's whole path: `other/a.jpg` does not match `photos/a.jpg`.
    """
    for path in dict.fromkeys(_iter_spellings(reference)):
        for prefix in _iter_prefixes(path):
            suffix = path.removeprefix(prefix)
            local_paths = paths_by_suffix.get(f"/{suffix}")
            if not local_paths and _NOT_BELOW_ROOT.match(path) and not path.startswith(("http://", "https://")):
                local_paths = paths_by_suffix.get(suffix)
            if local_paths:
                return _SuffixMatch(prefix, local_paths)
    return None
