"""The view model of one result, as a review queue or a notebook displays it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from PIL import Image

from skinray import images
from skinray.errors import InputError
from skinray.rendering.html import encode_image_data_uri, render_template
from skinray.results import Result

MAX_NOTEBOOK_RESULTS = 20
IMAGE_SIZE = 320

_OVERLAY_SIZE = (28, 28)
_OVERLAY_COLOUR = (0, 229, 255)  # cyan, which doesn't occur in skin
_OVERLAY_MAX_ALPHA = 170
_MAX_DISPLAYED_PROBABILITY = 1 - 1e-6  # a float32 sum can round to 1, which would display as certainty


class DiagnosisLayer(TypedDict):
    """A concept bottleneck's linear layer, from which queue.js recomputes a diagnosis. Each list is by class."""

    titles: list[str]
    maybe_malignant: list[bool]
    weights: list[list[float]]
    biases: list[float]


@dataclass(frozen=True)
class ModelView:
    """What a page needs from the model, besides its result rows. With the defaults, no malignancy is displayed.

    Attributes:
        titles: The display name of each class.
        malignant_classes: The classes known to be malignant.
        unknown_classes: The classes known to be neither malignant nor benign.
        prototype_images: A data URI of each prototype's training image, in the order of the evidence.
        diagnosis_layer: Set if the user can correct concepts in the page.
    """

    titles: Mapping[str, str] = field(default_factory=dict)
    malignant_classes: Sequence[str] = ()
    unknown_classes: Sequence[str] = ()
    prototype_images: Sequence[str] = ()
    diagnosis_layer: DiagnosisLayer | None = None

    @property
    def maybe_malignant_classes(self) -> list[str]:
        """The classes that are not known to be benign. Pages count them all towards a case's malignancy."""
        return [*self.malignant_classes, *self.unknown_classes]

    @property
    def malignancy_label(self) -> str:
        """The caption of the total probability of `maybe_malignant_classes`."""
        if not self.unknown_classes:
            return "malignant"
        return "malignant or unknown" if self.malignant_classes else "unknown malignancy"

    def get_title(self, class_name: str) -> str:
        return self.titles.get(class_name, class_name)


@dataclass(frozen=True)
class EvidenceView:
    """One concept or prototype of a case.

    Attributes:
        index: Its index in the result's evidence.
        bar_fraction: Its absolute contribution, relative to the largest of the case.
        overlay: A data URI of its heatmap, if the result has one.
    """

    index: int
    name: str
    value: float
    contribution: float
    bar_fraction: float
    overlay: str | None


@dataclass(frozen=True)
class CaseView:
    """One card. The fields with defaults are set only if the result's status is `ok`.

    Attributes:
        image: A data URI of the scored image, if it is available.
        malignancy: The total probability of the model's `maybe_malignant_classes`, if it has any.
        prediction_set: The title and probability of each class that is not ruled out, the most probable first.
        evidence: By descending absolute contribution.
    """

    result: Result
    display_name: str
    image: str | None
    aspect_ratio: float
    diagnosis_title: str | None = None
    malignancy: float | None = None
    prediction_set: Sequence[tuple[str, float]] = ()
    evidence: Sequence[EvidenceView] = ()
    contributions_sum_to_one: bool = False


def build_case_view(result: Result, model: ModelView, image: str | None, display_name: str) -> CaseView:
    """Return the card of `result`. An abstention's probabilities and evidence are unreliable, so they are omitted."""
    aspect_ratio = result.width / result.height if image and result.width and result.height else 1
    if result.status != "ok":
        return CaseView(result, display_name, image, aspect_ratio)
    probabilities = result.probabilities or {}
    malignancy = sum(probabilities.get(name, 0.0) for name in model.maybe_malignant_classes)
    ranked_classes = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    retained_classes = [name for name in ranked_classes if name in (result.prediction_set or ())]
    return CaseView(
        result,
        display_name,
        image,
        aspect_ratio,
        diagnosis_title=result.diagnosis and model.get_title(result.diagnosis),
        malignancy=min(malignancy, _MAX_DISPLAYED_PROBABILITY) if model.maybe_malignant_classes else None,
        prediction_set=[(model.get_title(name), probabilities[name]) for name in retained_classes],
        evidence=_build_evidence_views(result, include_all=model.diagnosis_layer is not None),
        contributions_sum_to_one=abs(sum(item.contribution for item in result.evidence or ()) - 1) < 1e-3,
    )


def load_scored_image(result: Result) -> str | None:
    """Return a data URI of the image at `result.uri`, or None unless that file still has the scored bytes."""
    if not result.uri:
        return None
    try:
        image_file = images.read_image_file(result.uri)
        if image_file.sha256 != result.sha256:
            return None
        return encode_image_data_uri(Image.fromarray(images.decode_image(image_file.data, IMAGE_SIZE).pixels))
    except (OSError, InputError):
        return None


def render_notebook_html(results: Sequence[Result]) -> str:
    """Return an HTML fragment with the cards of the first MAX_NOTEBOOK_RESULTS `results`.

    A result doesn't record which classes are malignant, so the cards make no statement about malignancy.
    """
    model = ModelView()
    cases = [
        build_case_view(result, model, load_scored_image(result), result.uri)
        for result in results[:MAX_NOTEBOOK_RESULTS]
    ]
    return render_template("notebook.html", "skinray.rendering", cases=cases, result_count=len(results), model=model)


def _build_evidence_views(result: Result, include_all: bool) -> list[EvidenceView]:
    """Return the evidence items of `result` that have a heatmap, or all of them, the largest contribution first."""
    evidence = result.evidence or []
    max_contribution = max((abs(item.contribution) for item in evidence), default=0) or 1
    views = [
        EvidenceView(
            index=index,
            name=item.name,
            value=item.value,
            contribution=item.contribution,
            bar_fraction=abs(item.contribution) / max_contribution,
            overlay=None if item.heatmap is None else _render_overlay(item.heatmap),
        )
        for index, item in enumerate(evidence)
        if include_all or item.heatmap is not None
    ]
    return sorted(views, key=lambda view: -view.bar_fraction)


def _render_overlay(heatmap: Sequence[Sequence[float]]) -> str:
    """Return a PNG data URI whose alpha is proportional to how far `heatmap` exceeds its own mean."""
    saliency = np.array(heatmap, dtype=np.float32)
    resized = Image.fromarray(saliency - saliency.mean()).resize(_OVERLAY_SIZE, Image.Resampling.BICUBIC)
    excess = np.asarray(resized).clip(0)
    overlay = Image.new("RGB", _OVERLAY_SIZE, _OVERLAY_COLOUR)
    overlay.putalpha(Image.fromarray((_OVERLAY_MAX_ALPHA * excess / (excess.max() or 1)).astype(np.uint8)))
    return encode_image_data_uri(overlay, "png")
