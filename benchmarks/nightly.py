"""Time a scoring run that finds nothing new, against a bare walk that only stats the same files.

    python -m benchmarks.nightly --model MODEL [--counts 100000 1000000]

The rows are copies of one real row under each file's key. The files are empty, since the run must not open them.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

import skinray
from benchmarks.commands import SKINRAY
from skinray import storage
from skinray.batch.listing import get_change_token
from skinray.datasets import draw_lesion
from skinray.results import FileState, ResultsWriter, to_table

FILES_PER_NIGHT = 2500
BARE_WALK = "import os, sys\nfor top, _, names in os.walk(sys.argv[1]):\n for name in names: os.stat(f'{top}/{name}')"
# A child inherits its parent's peak memory, so the measured process is started by a small intermediate one.
MEASURING_PARENT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
)


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), peak memory {self.peak_megabytes:,.0f} MB"


def measure_python(*arguments: object) -> ProcessUsage:
    """Run Python with `arguments`. The peak memory is the exact resident set size of its largest process."""
    command = [sys.executable, "-c", MEASURING_PARENT, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    *lines, usage_line = subprocess.check_output(command, text=True).splitlines()
    cpu_seconds, peak_kibibytes = map(float, usage_line.split())
    return ProcessUsage(time.perf_counter() - start, cpu_seconds, peak_kibibytes * 1024 / 1e6, "\n".join(lines))


def add_scored_files(directory: Path, writer: ResultsWriter, rows: pa.Table) -> None:
    """Create one file in `directory` for each of `rows`, and store what a scoring run would."""
    directory.mkdir(parents=True)
    for index in range(len(rows)):
        os.close(os.open(f"{directory}/ISIC_{index:07}.jpg", os.O_CREAT))
    files = list(storage.walk(directory))
    for column in ("uri", "version"):
        rows = rows.set_column(rows.column_names.index(column), column, [[getattr(file, column) for file in files]])
    writer.commit(rows)
    states = [FileState(file.uri, file.version, get_change_token(file)) for file in files]
    writer.set_current_versions(states, datetime.now(UTC))
    writer.compact()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    (result,) = skinray.load(options.model).predict(draw_lesion(0, 96).image)
    rows = to_table([result] * FILES_PER_NIGHT)

    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "archive").resolve()
        out = Path(directory, "results")
        writer = ResultsWriter(out, result.model_id)
        night_indices = itertools.count()
        file_count = 0
        for target_count in sorted(options.counts):
            while file_count < target_count:
                night_rows = rows.slice(0, target_count - file_count)
                add_scored_files(archive / f"night-{next(night_indices)}", writer, night_rows)
                file_count += len(night_rows)
            walk = measure_python("-c", BARE_WALK, archive)
            run = measure_python(SKINRAY, "score", archive, "--model", options.model, "--out", out)
            assert run.output.startswith("0 new")
            assert f"{file_count:,} skipped as already scored" in run.output
            print(f"{file_count:>9,} files: {run}, {run.seconds / walk.seconds:.1f}× a bare walk", flush=True)


if __name__ == "__main__":
    main()
