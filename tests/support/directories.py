"""Snapshots of a directory, to check that a refused command changed nothing."""

from pathlib import Path


def read_tree(directory: Path) -> dict[Path, bytes | None]:
    """Return the content of every file below `directory`, and None for every subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}
