"""Finds the file that a table cell or a file name pattern refers to."""

import fnmatch
import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from skinray import images, storage
from skinray.errors import InputError
from skinray.preparation.messages import format_truncated_list

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")


class AmbiguousFileError(InputError):
    """A reference to an image matches several files."""

    def __init__(self, reference: str, paths: Sequence[str]) -> None:
        super().__init__(
            f"{reference!r} matches {len(paths)} files, such as {paths[0]} and {paths[1]}: "
            "name the directory to use with --images, or give whole paths in the table"
        )


def normalize_path(path: str) -> str:
    """Return the key by which paths are compared, which ignores letter case and Unicode form."""
    return unicodedata.normalize("NFC", path).casefold()


def get_stem(path: str) -> str:
    """Return the last component of `path` without its image suffix. Other dots are part of the name."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return unicodedata.normalize("NFC", get_path_forms(name)[-1])


def get_path_forms(path: str) -> tuple[str, ...]:
    """Return `path` with and without its image suffix."""
    return (path, os.path.splitext(path)[0]) if images.has_image_suffix(path) else (path,)


def is_archive(path: str) -> bool:
    return path.lower().endswith(_ARCHIVE_SUFFIXES)


class FileIndex:
    """The files below the directory `root`, which is listed once and only if a lookup requires it.

    Args:
        excluded_directories: URIs of directories to leave out, in addition to trash and snapshot directories.
        allow_copies: Whether files of equal name and size count as one. Some downloads hold each directory twice.
    """

    def __init__(self, root: str, excluded_directories: Sequence[str] = (), allow_copies: bool = False) -> None:
        self.root = root
        self.system_directories: list[str] = []
        """The relative paths of the trash and snapshot directories that the listing skipped."""
        self._prefix = root.rstrip("/") + "/"
        self._excluded_directories = excluded_directories
        self._allow_copies = allow_copies
        self._directory_listings: dict[str, dict[str, list[str]]] = {}

    @functools.cached_property
    def file_sizes(self) -> dict[str, int]:
        """The size of every file, by its path relative to `root`."""
        files = storage.walk(self.root, prune=self._prune_directory)
        return dict(sorted((file.uri.removeprefix(self._prefix), file.size) for file in files))

    @property
    def is_listed(self) -> bool:
        return "file_sizes" in vars(self)

    def get_uri(self, path: str) -> str:
        return self._prefix + path

    def find_files(self, pattern: str) -> list[str]:
        """Return the URIs of the files whose name matches the lower-case glob `pattern`, one for each name."""
        paths_by_name = defaultdict(list)
        for path in self._match_pattern(pattern):
            paths_by_name[normalize_path(path.rpartition("/")[2])].append(path)
        return [self._require_unique(name, paths) for name, paths in paths_by_name.items()]

    def require_file(self, *patterns: str) -> str:
        """Return the URI of the one file that matches the first of `patterns` that has a match."""
        for pattern in patterns:
            if paths := self._match_pattern(pattern):
                return self._require_unique(pattern, paths)
        raise self.build_not_found_error(patterns[0])

    def build_not_found_error(self, description: str) -> InputError:
        """Return the error for a source that lacks the file `description`."""
        hint = self.format_unpack_hint() or "check the directory and --format"
        return InputError(f"{self.root} holds no {description}: {hint}")

    def format_unpack_hint(self) -> str:
        """Return the advice to unpack the archives that the listing found, or "" if there are none."""
        archives = list(filter(is_archive, self.file_sizes)) if self.is_listed else []
        return f"unpack {format_truncated_list(archives)} first" if archives else ""

    def find_image(self, reference: str) -> str | None:
        """Return the URI of the file that `reference` names, in any letter case, or None.

        `reference` is a URI, a path, or the end of a file's path. It may omit the image suffix.
        """
        path = reference if storage.is_uri(reference) else reference.replace("\\", "/")
        if storage.is_uri(path) or path.startswith(("/", "~/")):
            return self._find_in_directory(storage.normalize_uri(path))
        path = os.path.normpath(path)
        if path.startswith("../"):
            scheme, _, root = self.root.rpartition("://")
            resolved = os.path.normpath(f"{root}/{path}")
            return self._find_in_directory(f"{scheme}://{resolved}" if scheme else resolved)
        if self.is_listed and path in self.file_sizes:
            return self.get_uri(path)
        # The table may be in a directory of millions of other files, so a path that is exact causes no listing.
        if images.has_image_suffix(path) and (not self.is_listed or images.is_system_file(path)):
            directory, _, name = self.get_uri(path).rpartition("/")
            if name in self._list_directory(directory).get(normalize_path(name), ()):
                return self.get_uri(path)
        return self._search_by_suffix(path)

    def _prune_directory(self, uri: str) -> bool:
        name = storage.get_name(uri)
        if images.is_system_directory(name) or name == "lost+found":
            self.system_directories.append(uri.removeprefix(self._prefix))
            return True
        return uri in self._excluded_directories

    def _match_pattern(self, pattern: str) -> list[str]:
        return [
            path
            for path in self.file_sizes
            if fnmatch.fnmatchcase(normalize_path(path.rpartition("/")[2]), pattern) and not images.is_system_file(path)
        ]

    def _search_by_suffix(self, path: str) -> str | None:
        if path in self.file_sizes:
            return self.get_uri(path)
        key = normalize_path(path)
        matches = [
            candidate
            for candidate in self._paths_by_stem.get(normalize_path(get_stem(path)), ())
            if _has_path_suffix(normalize_path(candidate), key)
        ]
        if images.has_image_suffix(path):
            matches = [match for match in matches if normalize_path(match) == key] or matches
        matches = [match for match in matches if _has_path_suffix(match, path)] or matches
        if not self._are_copies(matches):
            raise AmbiguousFileError(path, matches)
        return self.get_uri(matches[0]) if matches else None

    def _find_in_directory(self, uri: str) -> str | None:
        directory, _, name = uri.rpartition("/")
        matches = self._list_directory(directory).get(normalize_path(name), [])
        if name in matches:
            return uri
        if len(matches) > 1:
            raise AmbiguousFileError(uri, matches)
        return f"{directory}/{matches[0]}" if matches else None

    def _list_directory(self, directory: str) -> dict[str, list[str]]:
        """Return the names in `directory`, by the normalized form of each with and without its image suffix."""
        if directory not in self._directory_listings:
            listing: dict[str, list[str]] = {}
            for name in storage.list_names(directory or "/"):
                for form in get_path_forms(name):
                    listing.setdefault(normalize_path(form), []).append(name)
            self._directory_listings[directory] = listing
        return self._directory_listings[directory]

    @functools.cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for path in self.file_sizes:
            if not images.is_system_file(path):
                index.setdefault(normalize_path(get_stem(path)), []).append(path)
        return index

    def _are_copies(self, paths: list[str]) -> bool:
        return len(paths) < 2 or (self._allow_copies and len({self.file_sizes[path] for path in paths}) == 1)

    def _require_unique(self, pattern: str, paths: list[str]) -> str:
        if not self._are_copies(paths):
            raise InputError(
                f"{pattern!r} matches {len(paths)} files, such as {paths[0]} and {paths[1]}: "
                "give a source directory that holds only one of them"
            )
        return self.get_uri(paths[0])


def _has_path_suffix(path: str, suffix: str) -> bool:
    """Return whether `path`, with or without its image suffix, ends in the whole components `suffix`."""
    return any(f"/{form}".endswith(f"/{suffix}") for form in get_path_forms(path))
