"""Compare recipes on the same splits, in this process and with one cache, so that shared work is done once.

    python -m benchmarks.compare SOURCE --format FORMAT --out DIR [--seeds 0 1 2] "RECIPE [KEY=VALUE ...]" ...

A seed determines both the split and the training. Metrics are for the test split, and differences are from the first
recipe. `calibration floor` is the calibration error that a perfectly calibrated model would show at that sample size.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.accuracy import METRIC_NAMES, compute_common_concept_auc
from benchmarks.commands import create_parser
from benchmarks.confidence_intervals import format_confidence_intervals
from skinray.config import load_recipe, parse_overrides
from skinray.datasets import Dataset
from skinray.devices import select_device
from skinray.metrics import compute_calibration_error, compute_concept_metrics, compute_metrics
from skinray.preparation import prepare
from skinray.training import DistributedContext, Trainer

LABEL_SAMPLE_COUNT = 200


class RecipeResult(NamedTuple):
    """The test results of one recipe and seed."""

    metrics: dict[str, float | None]
    labels: np.ndarray
    probabilities: np.ndarray
    prior: Sequence[float]


def compute_calibration_floor(labels: np.ndarray, probabilities: np.ndarray, prior: Sequence[float]) -> float:
    """Return the mean calibration error for labels sampled from `probabilities`, reweighted to the mix of `labels`."""
    weights = probabilities.astype(float) * np.bincount(labels, minlength=len(prior)) / prior
    distribution = weights / weights.sum(1, keepdims=True)
    samples = np.random.default_rng(0).multinomial(1, distribution, (LABEL_SAMPLE_COUNT, len(labels))).argmax(2)
    return float(np.mean([compute_calibration_error(sample, probabilities, prior) for sample in samples]))


def train_and_test(specification: str, dataset: Dataset, seed: int, cache_directory: Path) -> RecipeResult:
    """Train `specification`, a recipe's name followed by overrides, and measure it on the test split of `dataset`."""
    name, *overrides = specification.split()
    recipe = load_recipe(name, parse_overrides(overrides) | {"seed": seed})
    start_time = time.monotonic()
    trainer = Trainer(recipe, dataset, DistributedContext(select_device()), str(cache_directory))
    training_result = trainer.fit()
    metrics: dict[str, float | None] = {"train s": time.monotonic() - start_time}

    model = training_result.model
    output, targets = trainer.encode_split(model, "test")
    metrics |= {key: value for key, value in compute_metrics(model, output, targets).items() if key in METRIC_NAMES}
    if output.concept_logits is not None:
        concept_metrics = compute_concept_metrics(targets.concepts.cpu().numpy(), output.concept_logits.cpu().numpy())
        aucs = {concept: item["auc"] for concept, item in zip(model.label_space.concepts, concept_metrics, strict=True)}
        metrics |= compute_common_concept_auc(aucs, dataset)
    labels = targets.labels.cpu().numpy()
    probabilities = model.get_class_probabilities(output).detach().cpu().numpy()
    prior = recipe.compute_class_prior(model.label_space.class_counts)
    metrics["calibration_error"] = compute_calibration_error(labels, probabilities, prior)
    metrics["calibration floor"] = compute_calibration_floor(labels, probabilities, prior)
    print(f"{specification}, seed {seed}:", metrics, *training_result.notes, flush=True)
    return RecipeResult(metrics, labels, probabilities, prior)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("source")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--format", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()

    rows = []
    results_by_recipe = defaultdict(list)
    for seed in options.seeds:
        dataset_directory = options.out / f"dataset-{seed}"
        if not dataset_directory.exists():
            prepare(options.source, options.format, dataset_directory, seed)
        for specification in options.recipes:
            result = train_and_test(specification, Dataset.open(dataset_directory), seed, options.out / "cache")
            results_by_recipe[specification].append(result)
            rows.append({"name": specification, "seed": seed} | result.metrics)
    for specification, results in results_by_recipe.items():
        labels = np.concatenate([result.labels for result in results])
        probabilities = np.concatenate([result.probabilities for result in results])
        pooled_error = compute_calibration_error(labels, probabilities, results[-1].prior)
        print(f"{specification}: calibration error over all seeds' images {pooled_error:.3f}")
    table = pd.DataFrame(rows).set_index(["name", "seed"])
    print(format_confidence_intervals(table.reset_index()))
    if len(options.recipes) > 1:
        differences = table.drop(options.recipes[0], level="name").sub(table.loc[options.recipes[0]], level="seed")
        print("\nDifferences:", format_confidence_intervals(differences.reset_index()), sep="\n")


if __name__ == "__main__":
    main()
