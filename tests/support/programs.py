"""External programs that some tests need. `.ci/run` installs them."""

import os
import shutil
import sys
from pathlib import Path

import pytest

SKINRAY = Path(sys.executable).with_name("skinray")


def require_program(name):
    """Return the path of the program `name`. If it is missing, skip the test, or fail under SKINRAY_ALL_TESTS."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("SKINRAY_ALL_TESTS") else pytest.skip)(f"{name} is not installed")
