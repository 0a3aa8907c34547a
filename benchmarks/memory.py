"""Measure how the total peak memory of a command's processes grows with ten times the images.

    python -m benchmarks.memory score IMAGES --model MODEL [--counts 5000 50000] [--workers N]
    python -m benchmarks.memory train WORKDIR [--counts 6000 60000]

With `--workers`, `score` runs on Ray at every count. `train` is one epoch of fine-tuning a whole ResNet-18 at 64 px,
on the lesions that `benchmarks.prepare` generates.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.commands import SKINRAY, Measurement, create_parser, measure_command, time_command
from benchmarks.prepare import write_source
from benchmarks.score import make_archive

TRAIN_OVERRIDES = ["model.backbone=resnet18.a1_in1k", "model.image_size=64", "model.tuned_stages=4", "train.epochs=1"]
DEFAULT_IMAGE_COUNTS = {"score": [5_000, 50_000], "train": [6_000, 60_000]}


def measure_scoring(options: argparse.Namespace, image_count: int, directory: Path) -> Measurement:
    make_archive(options.source, directory / "archive", image_count)
    command = ["score", directory / "archive", "--model", options.model, "--out", directory / "results"]
    if options.workers:
        command += ["--workers", options.workers]
    return measure_command(SKINRAY, *command, sample_interval_seconds=3)


def measure_training(options: argparse.Namespace, image_count: int, directory: Path) -> Measurement:
    labels_path = write_source(options.source, image_count)
    time_command(SKINRAY, "prepare", labels_path, "--format=csv", "--out", directory / "dataset")
    command = ["train", "blackbox", "--data", directory / "dataset", "--out", directory / "run"]
    command += [f"--set={override}" for override in TRAIN_OVERRIDES]
    return measure_command(SKINRAY, *command, sample_interval_seconds=2)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("command", choices=DEFAULT_IMAGE_COUNTS)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--counts", type=int, nargs="+")
    options = parser.parse_args()
    measure = measure_scoring if options.command == "score" else measure_training
    peaks = []
    for image_count in options.counts or DEFAULT_IMAGE_COUNTS[options.command]:
        with tempfile.TemporaryDirectory() as directory:
            seconds, peak = measure(options, image_count, Path(directory))
        peaks.append(peak)
        print(f"{image_count:7,} images {seconds:7.1f} s {peak:6.0f} MB, {peak / peaks[0]:.2f}× the first", flush=True)


if __name__ == "__main__":
    main()
