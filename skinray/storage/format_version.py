"""The version check of every stored format."""

from skinray.errors import InputError


def check_format_version(uri: str, document: object, format_name: str, max_version: int) -> None:
    """Raise InputError unless the parsed JSON `document` has a `format_version` in [1, `max_version`].

    `uri` and `format_name`, such as "dataset", appear in the message.
    """
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{uri} is damaged, or is not in skinray's {format_name} format: format_version is {version}")
    if version > max_version:
        raise InputError(
            f"{uri} has {format_name} format {version}, and this skinray reads up to {max_version}: upgrade skinray"
        )
