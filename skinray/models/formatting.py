"""String formatting for explanations."""


def capitalize_first(text: str) -> str:
    """Return `text` with its first letter in upper case. Unlike `str.capitalize`, this preserves acronyms."""
    return text[:1].upper() + text[1:]


def join_with_and(items: list[str]) -> str:
    """Return `items` in the form `a, b and c`."""
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
