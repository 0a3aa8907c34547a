"""Measure how the time and peak memory of `skinray prepare` grow with the image count, duplicate search included.

    python -m benchmarks.prepare WORKDIR [--counts 6000 60000]

Generates 224 px lesions in WORKDIR once (about 12 kB each), every twentieth a resized copy of another, and runs the
whole command for each count, Ray's start-up included.
"""

import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.commands import SKINRAY, create_parser, measure_command
from skinray.datasets import Dataset, draw_lesion

COPY_INTERVAL = 20


def get_original_index(index: int) -> int:
    """Return the index of the image that image `index` copies, or `index` itself if it is an original."""
    return index - COPY_INTERVAL // 2 if index % COPY_INTERVAL == COPY_INTERVAL - 1 else index


def write_image(directory: Path, index: int) -> str:
    """Write image `index` and return its CSV row."""
    original_index = get_original_index(index)
    lesion = draw_lesion(original_index)
    image = Image.fromarray(lesion.image)
    path = directory / f"{index}.jpg"
    if index == original_index:
        image.save(path, quality=90)
        return f"{index},{lesion.label},patient {index // 3}"
    image.resize((160, 160)).save(path, quality=75)
    # A copy has its own patient, so only the duplicate search links it to its original.
    return f"{index},{lesion.label},copy {index}"


def write_source(working_directory: Path, image_count: int) -> Path:
    """Write `image_count` images and their label table, unless they exist, and return the table's path."""
    directory = working_directory / str(image_count)
    labels_path = directory / "labels.csv"
    if not labels_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as pool:
            rows = list(pool.map(partial(write_image, directory), range(image_count), chunksize=100))
        labels_path.write_text("\n".join(["image,label,patient_id", *rows]))
    return labels_path


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[6_000, 60_000])
    parser.add_argument("--draw-only", action="store_true", help="write the images and measure nothing")
    options = parser.parse_args()
    labels_paths = {image_count: write_source(options.workdir, image_count) for image_count in options.counts}
    if options.draw_only:
        return

    print("images  seconds  peak MB  copies found  false sets")
    measurements = []
    for image_count, labels_path in labels_paths.items():
        dataset_directory = options.workdir / f"dataset-{image_count}"
        command = ["prepare", labels_path, "--format", "csv", "--out", dataset_directory]
        measurement = measure_command(SKINRAY, *command, sample_interval_seconds=0.5)
        measurements.append(measurement)
        report = Dataset.open(dataset_directory).read_quality_report()
        reported_sets = [tuple(sorted(map(int, ids))) for ids in report.duplicates]
        expected_sets = {(get_original_index(i), i) for i in range(image_count) if get_original_index(i) != i}
        found_count = len(expected_sets.intersection(reported_sets))
        print(
            f"{image_count:6}  {measurement.seconds:7.1f}  {measurement.peak_megabytes:7.0f}  "
            f"{found_count:5}/{len(expected_sets):<6}  {len(reported_sets) - found_count:10}"
        )
        shutil.rmtree(dataset_directory)
    time_ratio = measurements[-1].seconds / measurements[0].seconds
    memory_ratio = measurements[-1].peak_megabytes / measurements[0].peak_megabytes
    print(f"last / first: time {time_ratio:.2f}, memory {memory_ratio:.2f}")


if __name__ == "__main__":
    main()
