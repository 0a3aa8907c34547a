"""`skinray evaluate`: a model's metrics and predictions on one split of a dataset."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from skinray import storage
from skinray.datasets import Dataset, get_concept_column, match_classes, read_shard_images, serialize_parquet
from skinray.errors import InputError
from skinray.evaluation.concept_curves import (
    CorrectionPoint,
    ZeroingPoint,
    compute_correction_curve,
    compute_zeroing_curve,
)
from skinray.evaluation.isic_submission import format_submission
from skinray.evaluation.output_directory import EVALUATION_OUTPUT, METRICS_FILE, PREDICTIONS_FILE, SUBMISSION_FILE
from skinray.evaluation.overlap import OverlapCounts, find_model_overlap, make_no_images_error
from skinray.inference import Scorer, SplitOutputs, classify_probabilities
from skinray.metrics import (
    ClassMetrics,
    ConceptMetrics,
    DiagnosisMetrics,
    Labels,
    Probabilities,
    SubgroupMetrics,
    build_targets,
    compute_bootstrap_intervals,
    compute_calibration_error,
    compute_class_metrics,
    compute_concept_metrics,
    compute_metrics,
    compute_subgroup_metrics,
    find_subgroup_columns,
)
from skinray.models import ModelOutput, Targets
from skinray.results import SCHEMA


class ConceptReport(TypedDict, total=False):
    """The keys of `metrics.json` that only a model with concepts has. The curves need a concept bottleneck."""

    concepts: dict[str, ConceptMetrics]
    zeroing_curve: list[ZeroingPoint]
    correction_curve: list[CorrectionPoint]


class EvaluationMetrics(DiagnosisMetrics, OverlapCounts, ConceptReport):
    """The content of `metrics.json`. It also has the scalar metrics that are specific to the model."""

    abstained: float
    coverage: float
    calibration_error: float
    intervals: dict[str, list[float]]
    classes: dict[str, ClassMetrics]
    subgroups: dict[str, dict[str, SubgroupMetrics]]
    model_id: str
    dataset_id: str
    split: str
    synthetic: bool
    class_matches: dict[str, str]
    left_out_unmatched: dict[str, int]


def open_split(dataset_uri: storage.Uri, split: str) -> Dataset:
    """Return the dataset at `dataset_uri`. Raises InputError if its `split` is empty."""
    dataset = Dataset.open(dataset_uri)
    if not dataset.count_rows(split):
        raise InputError(f"{dataset.uri} has no {split} images: choose another with --split")
    return dataset


@torch.no_grad()
def evaluate_model(
    model_uri: storage.Uri, dataset_uri: storage.Uri, output_uri: storage.Uri, split: str = "test"
) -> EvaluationMetrics:
    """Evaluate the model at `model_uri` on `split`, write the output files to `output_uri`, and return the metrics.

    Images that overlap the model's training or validation data are excluded and counted, as are images of classes
    that it lacks.
    """
    dataset = open_split(dataset_uri, split)
    with storage.lock_output_directory(output_uri, EVALUATION_OUTPUT) as uri:
        metrics, files = _evaluate_split(Scorer(model_uri), dataset, split)
        storage.initialize_output_directory(uri, EVALUATION_OUTPUT)
        # The metrics are removed first and written last, so they never describe another evaluation's files.
        storage.remove(storage.join(uri, METRICS_FILE))
        for name, data in files.items():
            storage.write_bytes(storage.join(uri, name), data)
        storage.write_json(storage.join(uri, METRICS_FILE), metrics)
    return metrics


def read_predictions(evaluation_uri: storage.Uri, classes: list[str]) -> tuple[Labels, Probabilities]:
    """Return the labels, as indices into the model's `classes`, and the probabilities of a stored evaluation."""
    data = storage.read_bytes(storage.join(evaluation_uri, PREDICTIONS_FILE))
    table = pq.read_table(pa.BufferReader(data), columns=["matched_label", "probabilities"])
    labels = np.array([classes.index(name) for name in table["matched_label"].to_pylist()])
    return labels, np.array([[value for _, value in row] for row in table["probabilities"].to_pylist()])


def _evaluate_split(scorer: Scorer, dataset: Dataset, split: str) -> tuple[EvaluationMetrics, dict[str, bytes]]:
    """Return the metrics, and the content of the other output files by name."""
    manifest = scorer.manifest
    subgroup_columns = [
        name for names in find_subgroup_columns(dataset.summary.other_columns).values() for name in names
    ]
    concept_columns = map(get_concept_column, dataset.summary.concepts)
    table = dataset.read_table(split, ["id", "label", "group", "sha256", *concept_columns, *subgroup_columns])
    label_names = table["label"].to_pylist()
    class_matches = _match_classes(sorted(set(label_names)), manifest.classes)
    is_matched = np.array([name in class_matches for name in label_names])

    # A challenge requires a row for every image, including those that the metrics exclude.
    all_outputs = scorer.forward_images(map(read_shard_images, dataset.get_shard_uris(split)))
    submission = format_submission(table["id"].to_pylist(), manifest.classes, all_outputs.probabilities.cpu().numpy())
    overlap = find_model_overlap(scorer, dataset, split, lambda: all_outputs.model_output.values)
    overlap_counts = overlap.count_images(is_matched)
    rows = np.flatnonzero(is_matched & ~overlap.is_excluded)
    if not len(rows):
        raise make_no_images_error(split, overlap_counts)

    table = table.take(rows)
    outputs = all_outputs.select_rows(torch.from_numpy(rows))
    class_indices = {name: manifest.classes.index(match) for name, match in class_matches.items()}
    targets = build_targets(table, class_indices, manifest.concepts).to(scorer.device)
    labels = targets.labels.cpu().numpy()
    probabilities = outputs.probabilities.cpu().double().numpy()
    predictions = _build_predictions(scorer, table, outputs, labels)
    abstained = predictions["abstained"].to_numpy()
    label_and_set = zip(
        predictions["matched_label"].to_pylist(), predictions["prediction_set"].to_pylist(), strict=True
    )
    is_covered = abstained | np.array([label in prediction_set for label, prediction_set in label_and_set])
    subgroup_cells = table.select(subgroup_columns).to_pydict()
    metrics: EvaluationMetrics = {
        **cast(DiagnosisMetrics, compute_metrics(scorer.model, outputs.model_output, targets)),
        "abstained": float(abstained.mean()),
        "coverage": float(is_covered.mean()),
        "calibration_error": compute_calibration_error(labels, probabilities, manifest.class_prior),
        "intervals": compute_bootstrap_intervals(labels, probabilities, table["group"].to_pylist()),
        "classes": compute_class_metrics(manifest.classes, labels, probabilities, is_covered),
        "subgroups": compute_subgroup_metrics(subgroup_cells, labels, probabilities, abstained),
        "model_id": manifest.id,
        "dataset_id": dataset.summary.id,
        "split": split,
        "synthetic": dataset.summary.synthetic or manifest.synthetic,
        "class_matches": class_matches,
        **overlap_counts,
        "left_out_unmatched": dict(Counter(name for name in label_names if name not in class_matches)),
        **_build_concept_report(scorer, outputs.model_output, targets),
    }
    return metrics, {SUBMISSION_FILE: submission, PREDICTIONS_FILE: serialize_parquet(predictions)}


def _match_classes(dataset_classes: Sequence[str], model_classes: Sequence[str]) -> dict[str, str]:
    """Return the model's class for each of `dataset_classes` that has one. Raises InputError if none has."""
    matches = {name: match for name, match in match_classes(dataset_classes, model_classes).items() if match}
    if not matches:
        raise InputError(
            f"none of the dataset's classes ({', '.join(dataset_classes)})"
            f" matches one of the model's ({', '.join(model_classes)})"
        )
    return matches


def _build_predictions(scorer: Scorer, table: pa.Table, outputs: SplitOutputs, labels: Labels) -> pa.Table:
    """Return the content of `predictions.parquet` for the dataset rows in `table`."""
    manifest = scorer.manifest
    columns = {name: table[name] for name in ("id", "group", "sha256", "label")}
    columns["matched_label"] = [manifest.classes[label] for label in labels]
    abstention_reasons = scorer.ood_detector.get_abstention_reasons(outputs.ood_scores)
    columns["abstained"] = [reason is not None for reason in abstention_reasons]
    classifications = [classify_probabilities(manifest, row) for row in outputs.probabilities.tolist()]
    for name in classifications[0]:
        columns[name] = pa.array([row.get(name) for row in classifications], SCHEMA.field(name).type)
    concept_logits = outputs.model_output.concept_logits
    if concept_logits is not None:
        concepts = [dict(zip(manifest.concepts, row, strict=True)) for row in concept_logits.sigmoid().tolist()]
        columns["concepts"] = pa.array(concepts, SCHEMA.field("probabilities").type)
    return pa.table(columns)


def _build_concept_report(scorer: Scorer, output: ModelOutput, targets: Targets) -> ConceptReport:
    """Return each concept's metrics and the intervention curves, as far as the model has them."""
    report = ConceptReport()
    if output.concept_logits is not None:
        concept_metrics = compute_concept_metrics(targets.concepts.cpu().numpy(), output.concept_logits.cpu().numpy())
        report["concepts"] = dict(zip(scorer.manifest.concepts, concept_metrics, strict=True))
    if scorer.model.has_concept_bottleneck:
        report["zeroing_curve"] = compute_zeroing_curve(scorer.model, output.values, targets)
        report["correction_curve"] = compute_correction_curve(scorer.model, output.values, targets)
    return report
