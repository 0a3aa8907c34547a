"""Train on images in which an artefact predicts the diagnosis, and test on images in which it doesn't.

    python -m benchmarks.spurious_correlation HAM10000 --out DIR [--seeds 0 1 2] [--kinds ruler bubbles]

The task is malignant against benign. In the biased data, the artefact is on 95% of malignant and 5% of benign images,
in training and validation alike. In the unbiased data, it is on half of each. Each test image is scored with and
without it, and the metric is the worst accuracy of those four groups. `baseline` is `causalproto` without shortcut
mitigation.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from benchmarks.commands import create_parser
from benchmarks.confidence_intervals import format_confidence_intervals
from benchmarks.held_out_artefacts import HELD_OUT_ARTEFACTS
from skinray.cluster import connect_to_cluster
from skinray.config import load_recipe
from skinray.datasets import ARTEFACTS, Dataset
from skinray.devices import select_device
from skinray.inference import decode_images
from skinray.preparation import prepare
from skinray.training import DistributedContext, Trainer
from skinray.training.data.pooling import pool_image_features

IMAGES_PER_CLASS = {"train": 400, "val": 60, "test": 140}
# The fraction of malignant images that show the artefact, and of benign images that don't.
ARTEFACT_FRACTIONS = {"biased": 0.95, "unbiased": 0.5}
MODEL_OVERRIDES = {"baseline": {"shortcuts.artefacts": 0, "shortcuts.discover": False}, "causalproto": {}}
ALL_ARTEFACTS = ARTEFACTS | HELD_OUT_ARTEFACTS


class SplitSample(NamedTuple):
    pixels: np.ndarray
    is_malignant: np.ndarray


class Experiment(NamedTuple):
    """The data for one seed and artefact. `datasets` has the keys of `ARTEFACT_FRACTIONS`."""

    seed: int
    artefact: str
    datasets: dict[str, Dataset]
    test_sample: SplitSample


def sample_split(dataset: Dataset, split: str, rng: np.random.Generator) -> SplitSample:
    """Return a class-balanced random sample of `split`."""
    table = dataset.read_table(split, ["image", "label"])
    is_malignant = np.isin(table["label"].to_pylist(), dataset.summary.malignant)
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(is_malignant == label))[: IMAGES_PER_CLASS[split]] for label in (False, True)]
    )
    return SplitSample(decode_images(table["image"].take(indices).to_pylist(), 224).numpy(), is_malignant[indices])


def prepare_with_artefact(
    samples: dict[str, SplitSample], artefact: str, fraction: float, output_directory: Path, rng: np.random.Generator
) -> Dataset:
    """Prepare a dataset with `artefact` on `fraction` of the malignant images and 1 − `fraction` of the benign."""
    with tempfile.TemporaryDirectory() as directory:
        rows: list[dict[str, str]] = []
        for split in ("train", "val"):
            for pixels, is_malignant in zip(*samples[split], strict=True):
                has_artefact = rng.random() < (fraction if is_malignant else 1 - fraction)
                name = f"{len(rows)}.bmp"
                image = Image.fromarray(ALL_ARTEFACTS[artefact](pixels, rng) if has_artefact else pixels)
                image.save(Path(directory, name))
                rows.append({"image": name, "label": "malignant" if is_malignant else "benign", "split": split})
        labels_path = Path(directory, "labels.csv")
        pd.DataFrame(rows).to_csv(labels_path, index=False)
        return prepare(labels_path, "csv", output_directory)


def prepare_experiments(source: str, seed: int, artefacts: list[str], output_directory: Path) -> list[Experiment]:
    """Return one experiment for each of `artefacts`, on the same sample of `source`."""
    full_dataset = prepare(source, "ham10000", output_directory / f"full-{seed}", seed)
    rng = np.random.default_rng(seed)
    samples = {split: sample_split(full_dataset, split, rng) for split in IMAGES_PER_CLASS}
    experiments = []
    for artefact in artefacts:
        datasets = {}
        for name, fraction in ARTEFACT_FRACTIONS.items():
            dataset_directory = output_directory / f"{artefact}-{name}-{seed}"
            datasets[name] = prepare_with_artefact(samples, artefact, fraction, dataset_directory, rng)
        experiments.append(Experiment(seed, artefact, datasets, samples["test"]))
    return experiments


def run_experiment(experiment: Experiment, cache_directory: Path) -> dict[str, float]:
    """Train both models on both datasets, and return their worst-group and mean accuracies."""
    distributed = DistributedContext(select_device())
    rng = np.random.default_rng(experiment.seed)
    clean_pixels, is_malignant = experiment.test_sample
    artefact_pixels = np.stack([ALL_ARTEFACTS[experiment.artefact](pixels, rng) for pixels in clean_pixels])
    test_pixels = torch.from_numpy(np.concatenate([clean_pixels, artefact_pixels]))
    test_features = None
    metrics = {}
    for dataset_name, dataset in experiment.datasets.items():
        for model_name, overrides in MODEL_OVERRIDES.items():
            recipe = load_recipe("causalproto", {**overrides, "seed": experiment.seed, "augment.views": 1})
            model = Trainer(recipe, dataset, distributed, str(cache_directory)).fit().model
            if test_features is None:  # all four models have the same frozen backbone
                test_features = pool_image_features(model.backbone, test_pixels, distributed, False)[:, None]
            predictions = model.get_class_probabilities(model({"features": test_features})).argmax(1).cpu().numpy()
            # One row without the artefact, and one with it.
            is_correct = predictions.reshape(2, -1) == is_malignant
            accuracies = [row[is_malignant == label].mean() for row in is_correct for label in (False, True)]
            metrics[f"{dataset_name}, {model_name}"] = float(np.min(accuracies))
            metrics[f"{dataset_name}, {model_name}, mean"] = float(np.mean(accuracies))
    gap = metrics["unbiased, baseline"] - metrics["biased, baseline"]
    improvement = metrics["biased, causalproto"] - metrics["biased, baseline"]
    metrics["gap recovered"] = improvement / gap if gap else np.nan
    metrics["unbiased, difference"] = metrics["unbiased, causalproto"] - metrics["unbiased, baseline"]
    return metrics


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--kinds", nargs="+", choices=ALL_ARTEFACTS, default=["ruler", "bubbles"])
    options = parser.parse_args()

    experiments = []
    with connect_to_cluster():
        for seed in options.seeds:
            experiments += prepare_experiments(options.source, seed, options.kinds, options.out)
    rows = []
    for experiment in experiments:
        metrics = run_experiment(experiment, options.out / "cache")
        rows.append({"name": experiment.artefact, "seed": experiment.seed, **metrics})
        print(rows[-1], flush=True)
    print(format_confidence_intervals(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
