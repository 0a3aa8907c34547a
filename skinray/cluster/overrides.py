"""Temporary changes to process-wide settings, which are how much of Ray is configured."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set the environment `variables` for the block; a value of None unsets one.

    On exit the whole environment is restored, including the variables that Ray set inside the block.
    """
    original = dict(os.environ)
    try:
        _update_environment(variables)
        yield
    finally:
        _update_environment(dict.fromkeys(os.environ) | original)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set the existing attribute `name` of `target` to `value` for the block."""
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
