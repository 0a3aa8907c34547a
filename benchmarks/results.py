"""Measure the cost of a commit during a long run, and the peak memory of reading the RESULTS that it leaves.

    python -m benchmarks.results [--commits 14400] [--rows-per-commit 70] [--model MODEL] [--out RESULTS]

The defaults are an eight-hour run that commits every two seconds. Rows have random values and the shape of the default
CausalProto's on HAM10000: 7 classes, 70 prototypes and three 7×7 heatmaps. With `--model` they carry its id, so that
`skinray report` loads it. With `--out` the RESULTS is kept, and an existing one is only read.
"""

import argparse
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from benchmarks.commands import SKINRAY
from benchmarks.nightly import measure_python
from skinray.bundle import read_manifest
from skinray.results import SCHEMA, ResultsWriter, RunSummary, read_results_id

HAM10000_CLASSES = ["akiec", "bcc", "bkl", "df", "mel", "nv", "vasc"]
EVIDENCE_COUNT = 70
HEATMAP_COUNT = 3
HEATMAP_SIDE = 7
ROWS_PER_NIGHT = 10_000
# The cost of a commit is the median over this many commits up to it.
WINDOW_COMMITS = 50
FIRST_SCORED_AT = datetime(2026, 1, 1, tzinfo=UTC)


def group_values(values: pa.Array, list_length: int) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, list_length), values)


def make_evidence(row_count: int, generator: np.random.Generator) -> pa.ListArray:
    item_count = row_count * EVIDENCE_COUNT
    has_heatmap = np.arange(item_count) % EVIDENCE_COUNT < HEATMAP_COUNT
    cells = pa.array(generator.random(has_heatmap.sum() * HEATMAP_SIDE**2, np.float32))
    heatmap_offsets = np.append(0, has_heatmap.cumsum()) * HEATMAP_SIDE
    heatmaps = pa.ListArray.from_arrays(heatmap_offsets, group_values(cells, HEATMAP_SIDE), mask=pa.array(~has_heatmap))
    names = [f"{HAM10000_CLASSES[index % 7]}: ISIC_{24306 + 97 * index:07}" for index in range(EVIDENCE_COUNT)]
    columns = [names * row_count, *generator.random((2, item_count), np.float32), heatmaps]
    items = pa.StructArray.from_arrays(columns, ["name", "value", "contribution", "heatmap"])
    return group_values(items, EVIDENCE_COUNT)


def make_rows(indices: range, model_id: str, classes: list[str], generator: np.random.Generator) -> pa.Table:
    """Return the rows with `indices`. Row i is scored i seconds after `FIRST_SCORED_AT`."""
    row_count = len(indices)
    probabilities = generator.dirichlet(np.full(len(classes), 0.3), row_count)
    diagnoses = [classes[index] for index in probabilities.argmax(1)]
    columns = {
        "uri": [f"/srv/archive/night-{index // ROWS_PER_NIGHT:04}/ISIC_{index:07}.jpg" for index in indices],
        "version": [f"{250_000 + index}-{1_767_225_600_123_456_789 + 7919 * index}" for index in indices],
        "sha256": [generator.bytes(32).hex() for _ in indices],
        "width": [600] * row_count,
        "height": [450] * row_count,
        "model_id": [model_id] * row_count,
        "scored_at": [FIRST_SCORED_AT + timedelta(seconds=index) for index in indices],
        "status": ["ok"] * row_count,
        "error": [None] * row_count,
        "diagnosis": diagnoses,
        "confidence": probabilities.max(1).tolist(),
        "probabilities": [list(zip(classes, row, strict=True)) for row in probabilities.tolist()],
        "prediction_set": [[diagnosis] for diagnosis in diagnoses],
        "evidence": make_evidence(row_count, generator),
        "explanation": [f"Row {index} resembles training images of its class. " * 4 for index in indices],
    }
    return pa.table(columns, schema=SCHEMA)


def write_results(results_uri: str, commit_count: int, rows_per_commit: int, model_uri: str | None) -> None:
    """Commit and compact as a scoring run does, and print the cost of the 100th commit and of the last."""
    manifest = read_manifest(model_uri) if model_uri else None
    model_id = manifest.id if manifest else "0" * 16
    classes = manifest.classes if manifest else HAM10000_CLASSES
    writer = ResultsWriter(results_uri, model_id)
    generator = np.random.default_rng(0)
    cpu_seconds = []
    wall_seconds = []
    for commit in range(commit_count):
        rows = make_rows(range(commit * rows_per_commit, (commit + 1) * rows_per_commit), model_id, classes, generator)
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        writer.commit(rows)
        cpu_seconds.append(time.process_time() - cpu_start)
        wall_seconds.append(time.perf_counter() - wall_start)
        writer.compact_if_needed()
    writer.compact()
    summary = RunSummary(
        archive="/srv/archive", results=writer.uri, model=model_uri or "model", model_id=model_id, synthetic_model=False
    )
    summary.save()

    for clock_name, seconds in (("CPU time", cpu_seconds), ("wall time", wall_seconds)):
        early = statistics.median(seconds[:100][-WINDOW_COMMITS:])
        late = statistics.median(seconds[-WINDOW_COMMITS:])
        print(
            f"{clock_name}: commit 100 takes {1000 * early:.1f} ms, "
            f"commit {commit_count:,} takes {1000 * late:.1f} ms ({late / early:.2f}×)",
            flush=True,
        )


def measure_readers(results_uri: str, row_count: int, report_path: str) -> None:
    last_night = FIRST_SCORED_AT + timedelta(seconds=max(row_count - ROWS_PER_NIGHT, 0))
    for arguments in (
        f"since='{last_night.isoformat()}'",
        "columns=['uri', 'diagnosis', 'confidence']",
        "columns=['uri', 'status', 'probabilities']",
    ):
        script = f"import sys, skinray; print(len(skinray.read_results(sys.argv[1], {arguments})))"
        usage = measure_python("-c", script, results_uri)
        print(f"read_results({arguments}): {int(usage.output):,} rows, {usage}", flush=True)
    print(f"skinray report: {measure_python(SKINRAY, 'report', results_uri, '--out', report_path)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, default=14_400)
    parser.add_argument("--rows-per-commit", type=int, default=70)
    parser.add_argument("--model")
    parser.add_argument("--out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results_uri = options.out or f"{directory}/results"
        if read_results_id(results_uri) is None:
            write_results(results_uri, options.commits, options.rows_per_commit, options.model)
        measure_readers(results_uri, options.commits * options.rows_per_commit, f"{directory}/report.html")


if __name__ == "__main__":
    main()
