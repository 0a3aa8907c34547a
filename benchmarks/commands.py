"""Measure the time and memory of whole commands, start-up included."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CORE_COUNT = os.cpu_count() or 1
SKINRAY = Path(sys.executable).with_name("skinray")
# Without these, Daft reports each use over the network.
_TELEMETRY_OPT_OUT = {"DO_NOT_TRACK": "true", "SCARF_NO_ANALYTICS": "true"}


class Measurement(NamedTuple):
    seconds: float
    # The total of all the command's processes, with shared pages counted once.
    peak_megabytes: float


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser whose help shows `description`, a module's docstring, as it is written."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def time_command(*arguments: object, environment: Mapping[str, str] = os.environ) -> float:
    """Run Python with `arguments` and return the elapsed seconds."""
    return measure_command(*arguments, sample_interval_seconds=None, environment=environment).seconds


def measure_command(
    *arguments: object, sample_interval_seconds: float | None = 1.0, environment: Mapping[str, str] = os.environ
) -> Measurement:
    """Run Python with `arguments`, sampling its memory every `sample_interval_seconds`. Sampling slows it slightly."""
    # Allocator settings from the caller's shell would bias a comparison.
    variables = {name: value for name, value in environment.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, *map(str, arguments)]
    peak_bytes = 0
    start_time = time.perf_counter()
    process = psutil.Popen(command, env=variables | _TELEMETRY_OPT_OUT, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            usages = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
            peak_bytes = max(peak_bytes, sum(getattr(usage, "pss", usage.uss) for usage in usages))
        with suppress(psutil.TimeoutExpired):
            process.wait(sample_interval_seconds)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed with exit status {process.returncode}")
    return Measurement(time.perf_counter() - start_time, peak_bytes / 1e6)
