"""The report of a RESULTS directory: a review queue of one model's current rows."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import pyarrow.compute as pc

from skinray import storage
from skinray.bundle import Manifest, find_bundle, read_diagnosis_layer, read_manifest, read_prototype_image
from skinray.datasets import get_class_title, resolve_malignancy
from skinray.errors import InputError
from skinray.rendering import (
    CaseView,
    DiagnosisLayer,
    ModelView,
    build_case_view,
    encode_data_uri,
    load_scored_image,
    render_template,
)
from skinray.report.case_selector import SELECTOR_COLUMNS, CaseSelector
from skinray.results import Result, ResultsReader, RunSummary, from_table, read_summaries

MAX_CASES = 2000
_IMAGE_READER_THREADS = 8


@dataclass(frozen=True)
class _LocatedModel:
    uri: storage.Uri
    manifest: Manifest


def render_review_queue(results_uri: str, model_uri: storage.Uri | None, max_diagnoses: int) -> str:
    """Return the HTML review queue of `model_uri`, or of the model that scored last if that is None.

    The page holds up to `max_diagnoses` diagnoses, and up to a quarter as many each of abstentions and errors.
    """
    if not 1 <= max_diagnoses <= MAX_CASES:
        raise InputError(f"--cases must be from 1 to {MAX_CASES:,}, not {max_diagnoses:,}")
    requested_model = None if model_uri is None else _LocatedModel(model_uri, read_manifest(model_uri))
    runs = read_summaries(results_uri)
    # Editing the malignancy of a class keeps a model's id, so only its last run is authoritative.
    last_runs = {run.model_id: run for run in runs}
    reader = ResultsReader(results_uri)

    # The model that scored last is known only at the end of the stream, so every model's cases are selected.
    models: dict[str, _LocatedModel | None] = {requested_model.manifest.id: requested_model} if requested_model else {}
    selectors: dict[str, CaseSelector] = {}
    for batch in reader.iter_batches(SELECTOR_COLUMNS):
        for model_id in pc.unique(batch["model_id"]).to_pylist():
            if model_id not in selectors:
                last_run = last_runs.get(model_id)
                model = models[model_id] = models.get(model_id) or _find_model(last_run)
                selectors[model_id] = CaseSelector(max_diagnoses, partial(_describe_classes, model, last_run))
            selectors[model_id].add_rows(batch.filter(pc.equal(batch["model_id"], model_id)))
    if not selectors:
        raise InputError(f"{results_uri} holds no current rows")
    if requested_model:
        model_id = requested_model.manifest.id
    else:
        model_id = max(selectors, key=lambda key: selectors[key].last_scored_at)
    if model_id not in selectors:
        raise InputError(f"{results_uri} has no rows of model {model_id}, only of {', '.join(sorted(selectors))}")

    selector = selectors[model_id]
    results = _read_results(reader, model_id, selector.get_selected_uris())
    model = models[model_id]
    model_view = _add_explanation_data(selector.model, model) if model else selector.model
    build_case = partial(_build_case, model=model_view, archives={run.archive.rstrip("/") for run in runs})
    with ThreadPoolExecutor(_IMAGE_READER_THREADS) as pool:
        cases = list(pool.map(build_case, results))
    last_run = last_runs.get(model_id)
    return render_template(
        "queue.html",
        "skinray.report",
        cases=cases,
        model=model_view,
        manifest=model and model.manifest,
        model_id=model_id,
        other_model_ids=sorted(selectors.keys() - {model_id}),
        status_counts=selector.status_counts,
        diagnosis_counts=[
            (model_view.get_title(name), count) for name, count in selector.diagnosis_counts.most_common()
        ],
        diagnosis_order=selector.describe_diagnosis_order(),
        last_run=last_run,
        synthetic=model.manifest.synthetic if model else bool(last_run and last_run.synthetic_model),
    )


def _find_model(last_run: RunSummary | None) -> _LocatedModel | None:
    """Return the model of `last_run`, if it is still at the location that the run recorded."""
    if last_run is None:
        return None
    try:
        manifest = read_manifest(last_run.model)
    except (OSError, InputError):
        return None
    return _LocatedModel(last_run.model, manifest) if manifest.id == last_run.model_id else None


def _describe_classes(model: _LocatedModel | None, last_run: RunSummary | None, row_classes: list[str]) -> ModelView:
    """Return the titles and malignancy of the classes of `model`.

    With no model, those of `row_classes` are returned: as `last_run` recorded them, or else inferred from their names.
    """
    if model:
        titles = dict(zip(model.manifest.classes, model.manifest.titles, strict=True))
        malignancy = model.manifest.malignancy
    else:
        titles = {name: get_class_title(name) for name in row_classes}
        recorded_classes = (last_run.malignant_classes, last_run.benign_classes) if last_run else ()
        malignancy = resolve_malignancy(row_classes, *recorded_classes)
    return ModelView(titles, malignancy.malignant, malignancy.unknown)


def _add_explanation_data(view: ModelView, model: _LocatedModel) -> ModelView:
    """Return `view` with the prototype images and the diagnosis layer of `model`, where it has them."""
    manifest = model.manifest
    bundle_uri = find_bundle(model.uri)
    images = [read_prototype_image(bundle_uri, manifest, index) for index in range(len(manifest.prototypes))]
    view = replace(view, prototype_images=[encode_data_uri(image, "jpeg") for image in images])
    if parameters := read_diagnosis_layer(bundle_uri, manifest):
        weights, biases = parameters
        maybe_malignant = [name in view.maybe_malignant_classes for name in manifest.classes]
        layer = DiagnosisLayer(titles=manifest.titles, maybe_malignant=maybe_malignant, weights=weights, biases=biases)
        view = replace(view, diagnosis_layer=layer)
    return view


def _read_results(reader: ResultsReader, model_id: str, uris: list[str]) -> list[Result]:
    """Return the complete result of `model_id` for each of `uris`, in that order."""
    results_by_uri = {}
    for batch in reader.iter_batches(uris=uris):
        for result in from_table(batch.filter(pc.equal(batch["model_id"], model_id))):
            results_by_uri[result.uri] = result
    return [results_by_uri[uri] for uri in uris]


def _build_case(result: Result, model: ModelView, archives: Collection[str]) -> CaseView:
    """Return the card of `result`, with its image only if that lies in one of `archives`.

    The `uri` of an upload is chosen by its client, so it could name any file that this process can read.
    """
    archive = next((archive for archive in archives if f"{result.uri}/".startswith(f"{archive}/")), None)
    is_in_archive = archive is not None and ".." not in result.uri.split("/")
    image = load_scored_image(result) if is_in_archive and result.status != "error" else None
    is_only_archive = archive is not None and len(archives) == 1
    return build_case_view(
        result, model, image, result.uri.removeprefix(f"{archive}/") if is_only_archive else result.uri
    )
