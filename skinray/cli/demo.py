"""The `skinray demo` command."""

from typing import Annotated

import typer

from skinray.cli.audit import audit
from skinray.cli.evaluate import evaluate
from skinray.cli.prepare import prepare
from skinray.cli.report import report
from skinray.cli.score import score
from skinray.cli.train import train
from skinray.errors import InputError

_IMAGE_SIZE = 128
_SHARED_OVERRIDES = ["model.backbone=resnet18.a1_in1k", f"model.image_size={_IMAGE_SIZE}", "augment.views=2"]
DEMO_OVERRIDES = {
    "causalproto": [*_SHARED_OVERRIDES, "train.epochs=12", "train.batch_size=32"],
    "mica": [
        *_SHARED_OVERRIDES,
        "model.text_encoder=sentence-transformers/all-MiniLM-L6-v2",
        "train.epochs=3",
        "stage2.epochs=20",
    ],
}
"""By recipe name: the `--set` values that make it small enough for a laptop."""

_SOURCE_NAME = "synthetic-lesions"
_ARCHIVE_NAME = "synthetic-archive"
_DATASET_NAME = "dataset"
_RESULTS_NAME = "results"
_RUN_SUFFIXES = ("", "-evaluation", "-audit", "-run.html", "-queue.html")


def demo(
    out: Annotated[str, typer.Option(metavar="DIR", help="The directory for all of the output.")] = "skinray-demo",
) -> None:
    """Prepare, train, evaluate, audit and score both models on synthetic lesions, and write their reports."""
    from skinray import read_results, storage
    from skinray.cluster import connect_to_cluster
    from skinray.datasets import write_synthetic_source

    _check_output_directory(out)
    print("These lesions are synthetic: the models and figures below say nothing about real skin.", flush=True)
    source = write_demo_source(out)
    archive_source = write_synthetic_source(storage.join(out, _ARCHIVE_NAME), 24, seed=1, size=_IMAGE_SIZE)
    dataset = storage.join(out, _DATASET_NAME)
    results = storage.join(out, _RESULTS_NAME)
    with connect_to_cluster():
        _print_heading("prepare")
        prepare(source, "synthetic", dataset)
        for name, overrides in DEMO_OVERRIDES.items():
            _print_heading(f"train {name}")
            train(name, dataset, storage.join(out, name), overrides=overrides)
    for name in DEMO_OVERRIDES:
        _print_heading(f"evaluate, audit, score and report {name}")
        run, evaluation, audit_output, run_page, queue_page = (storage.join(out, name + s) for s in _RUN_SUFFIXES)
        evaluate(run, dataset, evaluation)
        audit(run, dataset, audit_output, images=32)
        score(storage.join(archive_source, "images"), run, results)
        report(run, run_page)
        report(results, queue_page, run)

    _print_heading("sample results")
    for uri, rows in list(read_results(results).groupby("uri"))[:3]:
        print(storage.get_name(str(uri)), *rows["explanation"], sep="\n  ")
    print(f"\nThe output is in {storage.normalize_uri(out)}. Open mica-queue.html there in a browser.")


def write_demo_source(output_directory: str) -> str:
    """Write the demo's synthetic training images below `output_directory`, and return their directory."""
    from skinray import storage
    from skinray.datasets import write_synthetic_source

    return write_synthetic_source(storage.join(output_directory, _SOURCE_NAME), 480, seed=0, size=_IMAGE_SIZE)


def _check_output_directory(output_directory: str) -> None:
    """Raise InputError if the demo would write to anything in `output_directory` that an earlier demo did not create.

    An earlier demo is recognised by its synthetic training images, which it writes first.
    """
    from skinray import storage
    from skinray.datasets import SUMMARY_FILE, Dataset

    if storage.get_file_info(output_directory):
        raise InputError(f"{storage.normalize_uri(output_directory)} is a file: --out must be a directory")
    image_names = storage.list_output_names(storage.join(output_directory, _SOURCE_NAME, "images"))
    if image_names and all(name.startswith("synthetic_") for name in image_names):
        # `prepare` replaces any dataset, and the user may have put a real one here since.
        dataset = storage.join(output_directory, _DATASET_NAME)
        is_real = storage.exists(storage.join(dataset, SUMMARY_FILE)) and not Dataset.open(dataset).summary.synthetic
        conflicts = [dataset] if is_real else []
    else:
        names = [_SOURCE_NAME, _ARCHIVE_NAME, _DATASET_NAME, _RESULTS_NAME]
        names += [name + suffix for name in DEMO_OVERRIDES for suffix in _RUN_SUFFIXES]
        conflicts = [uri for name in names if storage.exists(uri := storage.join(output_directory, name))]
    if conflicts:
        raise InputError(f"the demo would overwrite {conflicts[0]}, which it did not create: choose another --out")


def _print_heading(step: str) -> None:
    print(f"\n== {step}", flush=True)
