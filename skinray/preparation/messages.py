"""Formatting shared by the notes and error messages of `prepare`."""

from collections.abc import Sequence


def format_truncated_list(items: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` of `items`, and count the rest."""
    remainder = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + remainder
