"""Escaping and masking of user-supplied text."""

import re

_URL_PASSWORD = re.compile(
    r"""
    ( :// [^\s/:\[]* : )                        # the end of the scheme, and the user
    (?! \d+ (?: / | [^\s@]* (?:\s|\Z) ) )       # not a port, as in http://host:9000/a@2x.jpg
    (?: (?!://) [^\n@] )* @                     # the password, which may contain slashes and spaces
    (?: (?: (?!://) [^\s@] )* @ )*              # and at signs
    """,
    re.VERBOSE,
)
_SCHEMELESS_URL_PASSWORD = re.compile(r"""((?<![^\s"'(=])[\w.-]+:)(?!//|\d+/)\S+@""")


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with its Markdown and HTML metacharacters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&!#~$])", r"\\\1", " ".join(text.split()))


def escape_spreadsheet_cell(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def mask_password(text: str) -> str:
    """Return `text` with the password of each `[scheme://]user:password@host` URL replaced by `***`."""
    return _SCHEMELESS_URL_PASSWORD.sub(r"\1***@", _URL_PASSWORD.sub(r"\1***@", text))
