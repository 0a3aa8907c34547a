"""What the scorer returns to Python callers."""

from typing import TypedDict

from skinray.bundle import Manifest
from skinray.metrics import select_prediction_set
from skinray.results import Evidence, Result


class Classification(TypedDict):
    """The fields of a result that follow from its class probabilities."""

    diagnosis: str
    confidence: float
    probabilities: dict[str, float]
    prediction_set: list[str]


class Explanation(Classification):
    """The fields of a result that follow from its evidence values."""

    evidence: list[Evidence]
    explanation: str


class Prediction(Result):
    """A result that a notebook displays with its image and evidence."""

    def _repr_html_(self) -> str:
        return PredictionList([self])._repr_html_()


class PredictionList(list[Prediction]):
    """A list of results that a notebook displays with their images and evidence."""

    def _repr_html_(self) -> str:
        from skinray.rendering import render_notebook_html

        return render_notebook_html(self)


def classify_probabilities(manifest: Manifest, probabilities: list[float]) -> Classification:
    """Return the diagnosis and prediction set of one image's class `probabilities` under `manifest`."""
    indices = select_prediction_set(probabilities, manifest.thresholds)
    return Classification(
        diagnosis=manifest.classes[indices[0]],
        confidence=probabilities[indices[0]],
        probabilities=dict(zip(manifest.classes, probabilities, strict=True)),
        prediction_set=[manifest.classes[index] for index in indices],
    )
