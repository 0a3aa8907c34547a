"""Time `skinray score` and each baseline in turn, on the same files and backbone, start-up included.

    python -m benchmarks.score IMAGES --model MODEL [MODEL ...] [--count 5000] [--against NAME ...]

The archive repeats the files of IMAGES. The baselines use the first model's backbone and input size, and write labels;
skinray writes explanations. `s3` is skinray with the archive on S3 and 30 ms added to each request, `on-ray` is skinray
forced to start Ray, and `limits` are upper bounds. The Daft baseline needs the `benchmarks` extra.

`--commands N` divides the files and cores among N concurrent commands, which simulates a GPU's actors without Ray.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from benchmarks.commands import CORE_COUNT, create_parser, time_command
from skinray import read_results
from skinray.bundle import read_manifest
from skinray.images import has_image_suffix

# The module of each baseline, followed by its extra arguments.
BASELINES = {
    "ray-data": ["benchmarks.baselines.ray_data"],
    "daft": ["benchmarks.baselines.daft_frame"],
    "dataloader": ["benchmarks.baselines.data_loader"],
    "hand-tuned": ["benchmarks.baselines.data_loader", "tuned"],
}
COMPARISONS = [*BASELINES, "s3", "on-ray", "limits"]
# A checkout that is not installed has no `skinray` executable.
SCORE_COMMAND = ("-c", "from skinray.cli import main; main()", "score")
LIMIT_FILE_COUNT = 32


def make_archive(image_directory: Path, archive: Path, file_count: int) -> list[Path]:
    """Fill `archive` with `file_count` images, and return the distinct ones. The others are hard links to those."""
    archive.mkdir()
    sources = sorted(
        path for path in image_directory.rglob("*") if path.suffix.lower() != ".dcm" and has_image_suffix(path.name)
    )
    paths = [shutil.copyfile(path, archive / f"{i}{path.suffix}") for i, path in enumerate(sources[:file_count])]
    for index, path in zip(range(len(paths), file_count), itertools.cycle(paths)):
        (archive / f"{index}{path.suffix}").hardlink_to(path)
    return paths


def shard_archive(archive: Path, shard_count: int) -> list[Path]:
    """Distribute hard links to the files of `archive` over `shard_count` sibling directories, and return those."""
    shards = [archive.with_name(f"shard-{index}") for index in range(shard_count)]
    for shard, path in zip(itertools.cycle(shards), sorted(archive.iterdir())):
        shard.mkdir(exist_ok=True)
        (shard / path.name).hardlink_to(path)
    return shards


def measure_scoring(
    archives: Sequence[Path | str],
    model: str,
    file_count: int,
    *options: str,
    environment: Mapping[str, str] = os.environ,
) -> float:
    """Return the images per second of concurrent `score` commands, one for each of `archives`."""
    variables = {**environment, "LOKY_MAX_CPU_COUNT": str(CORE_COUNT // len(archives))}

    def time_scoring(archive: Path | str, results: Path) -> float:
        arguments = (archive, "--model", model, "--out", results, *options)
        return time_command(*SCORE_COMMAND, *arguments, environment=variables)

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(archives)) as pool:
        outputs = [Path(directory, str(index)) for index in range(len(archives))]
        seconds = max(pool.map(time_scoring, archives, outputs))
        explanation_count = sum(read_results(uri, columns=["explanation"])["explanation"].count() for uri in outputs)
    assert explanation_count == file_count
    return file_count / seconds


def measure_baseline(name: str, archive: Path, file_count: int, backbone: str, image_size: int) -> float:
    """Return the images per second of the baseline `name`."""
    module, *arguments = BASELINES[name]
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "labels")
        seconds = time_command("-m", module, archive, output_path, backbone, image_size, *arguments)
        assert len(pd.read_parquet(output_path)) == file_count
    return file_count / seconds


def compare_throughput(
    image_directory: Path, models: list[str], file_count: int, comparisons: list[str], command_count: int = 1
) -> None:
    """Print the scoring throughput of each of `models`, and then that of each of `comparisons`."""
    manifest = read_manifest(models[0])
    backbone = manifest.recipe.model.backbone
    model_throughputs: list[float] = []

    def print_row(name: str, throughput: float) -> None:
        ratios = ", ".join(f"{model_throughput / throughput:.2f}×" for model_throughput in model_throughputs)
        print(f"{name:40} {file_count / throughput:7.1f} s {throughput:7.1f} images/s  {ratios}", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "archive")
        paths = make_archive(image_directory, archive, file_count)
        shards = shard_archive(archive, command_count)
        print(f"{file_count:,} images, {backbone} at {manifest.image_size} px, {CORE_COUNT} cores.")
        print("Each ratio is a model's throughput divided by the row's.")
        for model in models:
            throughput = measure_scoring(shards, model, file_count)
            print_row(model, throughput)
            model_throughputs.append(throughput)
        for name in comparisons:
            if name == "s3":
                from benchmarks.s3_server import BUCKET_URI, serve_bucket

                with serve_bucket(archive) as environment:
                    throughput = measure_scoring([BUCKET_URI], models[0], file_count, environment=environment)
                print_row(f"{models[0]} from S3", throughput)
            elif name == "on-ray":
                for model in models:
                    workers_option = f"--workers={max(CORE_COUNT // 2, 1)}"
                    print_row(f"{model} on Ray", measure_scoring([archive], model, file_count, workers_option))
            elif name == "limits":
                from benchmarks.throughput_limits import measure_limits

                files = [path.read_bytes() for path in paths[:LIMIT_FILE_COUNT]]
                for limit_name, throughput in measure_limits(models[0], files).items():
                    print_row(limit_name, throughput)
            else:
                print_row(name, measure_baseline(name, archive, file_count, backbone, manifest.image_size))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path, metavar="IMAGES")
    parser.add_argument("--model", nargs="+", required=True)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--against", nargs="*", choices=COMPARISONS, default=COMPARISONS)
    parser.add_argument("--commands", type=int, default=1)
    options = parser.parse_args()
    compare_throughput(options.image_directory, options.model, options.count, options.against, options.commands)


if __name__ == "__main__":
    main()
