"""Run the `prepare`, `train` and `evaluate` commands once for each seed, and report test metrics and times.

    python -m benchmarks.accuracy SOURCE --format FORMAT --recipe RECIPE --out DIR [--seeds 0 1 2] [--variant KEY=VALUE]

A seed determines both the split and the training. The variant trains after the recipe and shares its cache, so only
the recipe's time is that of a cold run. DIR keeps the datasets and runs.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from benchmarks.commands import SKINRAY, create_parser, time_command
from benchmarks.confidence_intervals import format_confidence_intervals
from skinray.datasets import Dataset, get_concept_column

MIN_COMMON_CONCEPT_POSITIVES = 40
METRIC_NAMES = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "concept_auc")


def compute_common_concept_auc(auc_by_concept: Mapping[str, float | None], dataset: Dataset) -> dict[str, float]:
    """Return, as one named column, the mean AUC of the concepts with enough positive images in `dataset`."""
    positive_counts = dataset.read_table(None, list(map(get_concept_column, auc_by_concept))).to_pandas().sum()
    aucs = [
        auc
        for name, auc in auc_by_concept.items()
        if positive_counts[get_concept_column(name)] >= MIN_COMMON_CONCEPT_POSITIVES
    ]
    return {f"auc of {len(aucs)} common concepts": pd.Series(aucs).mean()}


def read_metrics(evaluation_directory: Path, dataset: Dataset) -> dict[str, float]:
    """Return the reported metrics from the output of `skinray evaluate`."""
    metrics = json.loads((evaluation_directory / "metrics.json").read_text())
    names = (*METRIC_NAMES, "calibration_error", "coverage", "abstained")
    row = {name: metrics[name] for name in names if name in metrics}
    if "concepts" in metrics:
        row |= compute_common_concept_auc({name: item["auc"] for name, item in metrics["concepts"].items()}, dataset)
    return row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("source")
    parser.add_argument("--format", required=True)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variant", metavar="KEY=VALUE")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--archive", help="also score this directory with each model")
    options = parser.parse_args()

    rows = []
    for seed in options.seeds:
        dataset_directory = options.out / f"dataset-{seed}"
        prepare_seconds = time_command(
            SKINRAY, "prepare", options.source, "--format", options.format, "--out", dataset_directory, "--seed", seed
        )
        for name in filter(None, (options.recipe, options.variant)):
            run_directory = options.out / f"{name}-{seed}"
            evaluation_directory = options.out / f"{name}-{seed}-evaluation"
            overrides = [f"seed={seed}", f"cache={options.out / 'cache'}"]
            if name == options.variant:
                overrides.append(name)
            train_command = ["train", options.recipe, "--data", dataset_directory, "--out", run_directory]
            train_command += ["--workers", options.workers, *(f"--set={override}" for override in overrides)]
            evaluate_command = ["evaluate", run_directory, "--data", dataset_directory, "--out", evaluation_directory]
            times = {
                "prepare s": prepare_seconds,
                "train s": time_command(SKINRAY, *train_command),
                "evaluate s": time_command(SKINRAY, *evaluate_command),
            }
            if options.archive:
                results_directory = options.out / f"{name}-{seed}-results"
                score_command = ["score", options.archive, "--model", run_directory, "--out", results_directory]
                times["score s"] = time_command(SKINRAY, *score_command)
            metrics = read_metrics(evaluation_directory, Dataset.open(dataset_directory))
            rows.append({"name": name, "seed": seed} | metrics | times)
    table = pd.DataFrame(rows).set_index(["name", "seed"]).round(4)
    print(table.to_string(), format_confidence_intervals(table.reset_index()), sep="\n\n")


if __name__ == "__main__":
    main()
