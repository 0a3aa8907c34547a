"""Reads one directory per class, with train, val and test directories above them, below them, or absent."""

from skinray import images
from skinray.datasets import normalize_text
from skinray.errors import InputError
from skinray.preparation.file_index import get_stem
from skinray.preparation.messages import format_truncated_list
from skinray.preparation.records import NOT_AN_IMAGE, SPLIT_ALIASES, ReadRequest, Record, Source

# Fewer subdirectories are more likely to be "images" or "batch 2" than patients, and could not fill three splits.
_MIN_GROUP_DIRECTORIES = 3


def read_image_folder(request: ReadRequest) -> Source:
    if request.table_uri is not None:
        raise InputError(f"{request.table_uri} is a file, but --format folders needs one directory per class")
    source = Source()
    files = request.source_files
    paths = [path for path in files.file_sizes if not _find_hidden_directory(path)]
    hidden_directories = {*files.system_directories, *filter(None, map(_find_hidden_directory, files.file_sizes))}
    if hidden_directories:
        source.notes.append(
            f"Skipped hidden or system directories: {format_truncated_list(sorted(hidden_directories))}."
        )

    parsed_paths = {path: _parse_path(path) for path in paths if not images.is_system_file(path)}
    has_splits = any(split for path, (split, _) in parsed_paths.items() if images.has_image_suffix(path))
    for path in paths:
        split, directories = parsed_paths.get(path, (None, []))
        is_named_as_image = path in parsed_paths and images.has_image_suffix(path)
        # Inside a class, a file with any name may be an image: decoding decides.
        if directories and (split or is_named_as_image or not has_splits):
            label = normalize_text(directories[0])
            group = directories[1] if len(directories) > 1 else None
            source.records.append(Record(get_stem(path), files.get_uri(path), label, group=group, split=split))
        else:
            source.dropped["not in a class folder" if is_named_as_image else NOT_AN_IMAGE].append(path)
    _validate_groups(source, files.root)
    return source


def _validate_groups(source: Source, root: str) -> None:
    """Keep the subdirectories of the classes as groups if there are enough of them, and note the decision."""
    subdirectories = {record.group for record in source.records if record.group}
    if len(subdirectories) > 1 and len({record.label for record in source.records}) == 1:
        raise InputError(
            f"{root} has one class directory, {source.records[0].label}, which holds others such as "
            f"{min(subdirectories)}: give the directory that directly holds the classes"
        )
    if len(subdirectories) >= _MIN_GROUP_DIRECTORIES:
        source.notes.append("Each subdirectory of a class was treated as one patient or lesion, and kept in one split.")
        return
    for record in source.records:
        record.group = None
    source.notes.append(
        "The directories do not identify lesions or patients, so images of one may be in different splits. "
        "To keep them together, give each a subdirectory inside its class."
    )


def _find_hidden_directory(path: str) -> str | None:
    """Return the outermost directory in `path` whose name starts with a dot."""
    directories = path.split("/")[:-1]
    return next(("/".join(directories[:depth]) for depth, name in enumerate(directories, 1) if name[:1] == "."), None)


def _parse_path(path: str) -> tuple[str | None, list[str]]:
    """Return the split that one of the first two directories of `path` names, if any, and its other directories."""
    directories = path.split("/")[:-1]
    for depth, name in enumerate(directories[:2]):
        if split := SPLIT_ALIASES.get(normalize_text(name)):
            return split, directories[:depth] + directories[depth + 1 :]
    return None, directories
