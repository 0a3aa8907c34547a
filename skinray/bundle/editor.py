"""Edits of a trained model, which are saved as a new bundle."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from skinray import storage
from skinray.bundle.files import read_prototype_image, read_training_images
from skinray.bundle.manifest import Manifest, find_bundle
from skinray.bundle.serialization import (
    BundleContents,
    load_bundle,
    read_calibration_data,
    recalibrate_manifest,
    save_bundle,
)
from skinray.datasets import find_same_class, override_malignancy
from skinray.errors import InputError

MAX_WEIGHT = 1e6

_OUTPUT_KIND = storage.OutputKind("edited model")


class BundleEditor:
    """Applies edits to a copy of the model at `model_uri`. Nothing is written before `save`."""

    def __init__(self, model_uri: storage.Uri) -> None:
        self._uri = find_bundle(model_uri)
        self._bundle = load_bundle(self._uri)
        self._manifest = self._bundle.manifest
        self._model = self._bundle.model
        self._original_evidence_indices = list(range(len(self._model.evidence_names)))
        self._descriptions: list[str] = []
        self._changes_predictions = False

    def set_weight(self, concept: str, diagnosis: str, weight: float) -> None:
        """Set the weight of `concept` for the class `diagnosis` in a concept bottleneck."""
        weights = self._model.get_concept_weights()
        concept = find_concept(self._manifest, concept)
        if not abs(weight) <= MAX_WEIGHT:
            raise InputError(f"a weight must lie between -1e6 and 1e6, not {weight}")
        weights[self._find_class_index(diagnosis), self._manifest.concepts.index(concept)] = weight
        self._descriptions.append(f"the weight of {concept} for {diagnosis} is set to {weight:g}")
        self._changes_predictions = True

    def set_prior(self, prior: Mapping[str, float]) -> None:
        """Move the probabilities to the class `prior` by Bayes' rule. Its values are fractions or counts."""
        classes = self._manifest.classes
        prior_by_index = {self._find_class_index(name): value for name, value in prior.items()}
        if len(prior_by_index) < len(prior):
            raise InputError("the prior names a class twice")
        values = [prior_by_index.get(index, 0) for index in range(len(classes))]
        if invalid := [name for name, value in zip(classes, values, strict=True) if not 0 < value < math.inf]:
            raise InputError(
                f"the prior needs a number above 0 for every class, and lacks one for {', '.join(invalid)}"
            )
        log_prior = torch.tensor([math.log(value) for value in values]).double().log_softmax(0)
        self._model.add_class_bias((log_prior - torch.tensor(self._manifest.class_prior).double().log()).float())
        self._manifest.class_prior = log_prior.exp().tolist()
        self._descriptions.append("the class prior is changed")
        self._changes_predictions = True

    def remove_prototypes(self, names: Iterable[str]) -> None:
        """Remove prototypes. Each of `names` is an evidence name, or the id of a prototype's image."""
        evidence_names = list(self._model.evidence_names)
        remaining = self._model.remove_prototypes(names)
        self._descriptions += [
            f"prototype {name} is switched off" for index, name in enumerate(evidence_names) if index not in remaining
        ]
        self._original_evidence_indices = [self._original_evidence_indices[index] for index in remaining]
        self._manifest.prototypes = self._model.prototype_ids
        self._manifest.metrics.pop("purity", None)  # recomputing it needs the validation images
        self._changes_predictions = True

    def set_malignancy(self, malignant: Sequence[str], benign: Sequence[str]) -> None:
        """Mark the classes `malignant` and `benign` as such. Predictions, and so the model's id, stay the same."""
        self._manifest.set_malignancy(override_malignancy(self._manifest.malignancy, malignant, benign))
        self._descriptions += [f"class {name} is marked malignant" for name in malignant]
        self._descriptions += [f"class {name} is marked benign" for name in benign]

    def save(self, output_uri: storage.Uri) -> Manifest:
        """Write the edited model to the new or empty directory `output_uri`, and return its manifest."""
        manifest = self._manifest
        indices = self._original_evidence_indices
        calibration = read_calibration_data(self._uri, manifest)
        contents = BundleContents(
            calibration._replace(values=calibration.values[:, indices].contiguous()),
            read_training_images(self._uri, manifest),
            [read_prototype_image(self._uri, manifest, index) for index in indices if manifest.prototypes],
        )
        # Thresholds enter the id, and another machine would round them differently.
        if self._changes_predictions:
            recalibrate_manifest(manifest, self._model, contents.calibration)
        manifest.notes.append(f"Edited from model {manifest.id}: {'; '.join(self._descriptions)}.")
        with storage.lock_output_directory(output_uri, _OUTPUT_KIND) as uri:
            return save_bundle(uri, self._bundle, contents)

    def _find_class_index(self, name: str) -> int:
        classes = self._manifest.classes
        match = find_same_class(name, classes)
        if match is None:
            raise InputError(f"the model has no class {name}: it has {', '.join(classes)}")
        return classes.index(match)


def find_concept(manifest: Manifest, name: str) -> str:
    """Return the concept of `manifest` that is `name`, ignoring case and surrounding spaces, or raise InputError."""
    for concept in manifest.concepts:
        if concept.casefold() == name.strip().casefold():
            return concept
    raise InputError(f"the model has no concept {name}: it has {', '.join(manifest.concepts)}")
