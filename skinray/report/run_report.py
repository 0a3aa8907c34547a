"""The report of a run or a bundle: its metrics, learning curves, prototypes and audit."""

from contextlib import suppress
from typing import cast

import numpy as np
import pandas as pd

from skinray import storage
from skinray.bundle import read_calibration_data
from skinray.errors import InputError
from skinray.evaluation import (
    AUDIT_FILE,
    DICTIONARY_DIRECTORY,
    METRICS_FILE,
    AuditReport,
    DeletionTest,
    DictionaryEntry,
    EvaluationMetrics,
    read_predictions,
)
from skinray.inference import Scorer
from skinray.metrics import Labels, Probabilities, compute_class_metrics, select_prediction_set
from skinray.models import UNLABELLED
from skinray.rendering import encode_data_uri, encode_image_data_uri, render_template
from skinray.report import plots
from skinray.training import EpochResult, read_history

MAX_SEARCHED_DIRECTORIES = 200
_PLOTTED_METRICS = ("balanced_accuracy", "auc", "concept_auc")
_PROTOTYPE_SIZE = (128, 128)


def render_run_report(run_uri: str, evaluation_uri: storage.Uri | None, audit_uri: storage.Uri | None) -> str:
    """Return the HTML page of the run or bundle `run_uri`.

    If `evaluation_uri` or `audit_uri` is None, it is searched for in and beside the run. With no evaluation, the page
    shows the metrics of the validation images.
    """
    scorer = Scorer(run_uri, device="cpu")
    manifest = scorer.manifest
    evaluation_directory = _find_output_directory(run_uri, evaluation_uri, METRICS_FILE, manifest.id)
    audit_directory = _find_output_directory(run_uri, audit_uri, AUDIT_FILE, manifest.id)
    evaluation: EvaluationMetrics | None = None
    audit: AuditReport | None = None
    if audit_directory:
        audit = storage.read_json(storage.join(audit_directory, AUDIT_FILE))
    if evaluation_directory:
        evaluation = cast(EvaluationMetrics, storage.read_json(storage.join(evaluation_directory, METRICS_FILE)))
        labels, probabilities = read_predictions(evaluation_directory, manifest.classes)
        class_metrics = evaluation["classes"]
    else:
        labels, probabilities = _compute_validation_predictions(scorer)
        is_covered = [
            label in select_prediction_set(row, manifest.thresholds)
            for label, row in zip(labels, probabilities.tolist(), strict=True)
        ]
        class_metrics = compute_class_metrics(manifest.classes, labels, probabilities, np.array(is_covered))
    prototype_names = scorer.model.evidence_names if manifest.prototypes else []
    return render_template(
        "run.html",
        "skinray.report",
        manifest=manifest,
        synthetic=manifest.synthetic or bool(evaluation and evaluation["synthetic"]),
        evaluation_name=evaluation_directory and storage.get_name(evaluation_directory),
        metrics=evaluation or manifest.metrics,
        class_metrics=class_metrics,
        learning_curves=_plot_learning_curves(run_uri),
        roc_chart=plots.plot_roc_curves(manifest.titles, labels, probabilities),
        reliability_chart=plots.plot_reliability_diagram(labels, probabilities, manifest.class_prior),
        prototype_images={
            name: encode_image_data_uri(scorer.prototype_image(name).resize(_PROTOTYPE_SIZE))
            for name in prototype_names
        },
        audit=audit,
        deletion_chart=audit and _plot_deletion_test(audit["deletion"]),
        dictionary_entries=audit and audit_directory and _load_dictionary_entries(audit_directory, audit),
    )


def _compute_validation_predictions(scorer: Scorer) -> tuple[Labels, Probabilities]:
    """Return the labels and class probabilities of the labelled validation images, from the calibration data."""
    calibration = read_calibration_data(scorer.uri, scorer.manifest)
    is_labelled = calibration.labels != UNLABELLED
    probabilities = scorer.model.compute_probabilities(calibration.values[is_labelled])
    return calibration.labels[is_labelled].numpy(), probabilities.numpy()


def _find_output_directory(run_uri: str, requested_uri: storage.Uri | None, filename: str, model_id: str) -> str | None:
    """Return the directory whose `filename` describes `model_id`: `requested_uri`, or else one in or beside `run_uri`.

    The search prefers an output of the test split. Raises InputError if `requested_uri` has no such file.
    """
    if requested_uri:
        directory = storage.normalize_uri(requested_uri)
        if _read_split_name(directory, filename, model_id) is None:
            raise InputError(f"{directory} has no {filename} for model {model_id}")
        return directory
    directories = [run_uri]
    for parent in (run_uri, storage.get_parent(run_uri)):
        with suppress(OSError, InputError):
            names = storage.list_names(parent)[:MAX_SEARCHED_DIRECTORIES]
            directories += [storage.join(parent, name) for name in names]
    splits = {uri: split for uri in directories if (split := _read_split_name(uri, filename, model_id))}
    return min(splits, key=lambda uri: splits[uri] != "test", default=None)


def _read_split_name(directory: str, filename: str, model_id: str) -> str | None:
    """Return the split of the JSON file `filename` in `directory`, if it is readable and describes `model_id`."""
    with suppress(OSError, InputError):
        content = storage.read_json(storage.join(directory, filename))
        if isinstance(content, dict) and content.get("model_id") == model_id:
            return content.get("split")
    return None


def _plot_learning_curves(run_uri: str) -> dict[str, list[str]]:
    """Return a loss chart and a validation chart for each training stage. A bare bundle has none."""
    history = read_history(run_uri)
    epochs_by_stage: dict[str, list[EpochResult]] = {}
    for epoch in history.epochs if history else []:
        epochs_by_stage.setdefault(epoch.stage, []).append(epoch)
    return {stage: _plot_stage(epochs) for stage, epochs in epochs_by_stage.items()}


def _plot_stage(epochs: list[EpochResult]) -> list[str]:
    """Return the loss chart and the validation chart of the `epochs` of one stage."""
    epoch_numbers = [epoch.epoch for epoch in epochs]
    losses = pd.DataFrame([epoch.losses for epoch in epochs])
    validation_metrics = pd.DataFrame([epoch.validation_metrics for epoch in epochs]).filter(_PLOTTED_METRICS)
    return [
        plots.plot_curves({name.replace("_", " "): (epoch_numbers, table[name]) for name in table}, "epoch", y_label)
        for table, y_label in ((losses, "training loss"), (validation_metrics, "on validation images"))
    ]


def _plot_deletion_test(deletion: DeletionTest) -> str:
    curves = {
        "highlighted regions": (deletion["removed"], deletion["highlighted"]),
        "random regions": (deletion["removed"], deletion["random"]),
    }
    return plots.plot_curves(curves, "fraction of the image removed", "confidence")


def _load_dictionary_entries(audit_directory: str, audit: AuditReport) -> list[tuple[DictionaryEntry, str]]:
    """Return each dictionary entry of `audit` whose image exists in `audit_directory`, with that image's data URI."""
    entries = []
    for entry in audit["dictionary"]:
        image_uri = storage.join(audit_directory, DICTIONARY_DIRECTORY, storage.get_name(entry["picture"]))
        if storage.exists(image_uri):
            entries.append((entry, encode_data_uri(storage.read_bytes(image_uri), "jpeg")))
    return entries
