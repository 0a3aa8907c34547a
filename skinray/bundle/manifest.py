"""A bundle's manifest, readable without torch. It is written last, so its presence marks a complete bundle."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from skinray import storage
from skinray.config import Recipe
from skinray.datasets import ClassMalignancy, resolve_malignancy
from skinray.errors import InputError

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
RUN_BUNDLE_DIRECTORY = "model"

_CHECKSUM_KEY = "checksum"
_RelativePath = Annotated[str, StringConstraints(pattern=r"^(\w+/)*\w+\.\w+$")]


class ParityCheck(BaseModel):
    """The comparison of one execution mode with float32, on validation images."""

    images: int
    mean_difference: float | None
    changed_diagnoses: int
    accepted: bool


class Manifest(BaseModel):
    """The content of `manifest.json`. The field names are its stored keys."""

    format_version: int = FORMAT_VERSION
    id: str = ""
    recipe: Recipe
    classes: list[str]
    titles: list[str]
    training_counts: list[int]
    class_prior: list[float]
    malignant: list[str]
    benign: list[str] = []
    concepts: list[str]
    prototypes: list[str]
    """The id of each prototype's training image."""
    thresholds: list[float] = []
    """For each class, the minimum probability at which it is in the prediction set."""
    diagnosed_shares: list[float] = []
    """For each class, the fraction of validation images diagnosed as it: a baseline for drift."""
    abstained_share: float = 0.0
    """The abstention rate on validation images: a baseline for drift."""
    precisions: dict[str, ParityCheck] = {}
    """The parity check of each execution mode, by its name."""
    metrics: dict[str, int | float | None] = {}
    """The metrics on the validation split."""
    dataset_id: str
    dataset_source: str
    synthetic: bool
    notes: list[str]
    files: dict[_RelativePath, str] = {}
    """The SHA-256 of every other file of the bundle. Empty in format version 1."""

    @property
    def kind(self) -> str:
        return self.recipe.model.kind

    @property
    def image_size(self) -> int:
        return self.recipe.model.image_size

    @property
    def malignancy(self) -> ClassMalignancy:
        """The partition of the classes by malignancy. A class in neither stored list is resolved by its name."""
        return resolve_malignancy(self.classes, self.malignant, self.benign)

    @property
    def unknown_malignancy(self) -> list[str]:
        """The classes that are known to be neither malignant nor benign."""
        return self.malignancy.unknown

    def set_malignancy(self, malignancy: ClassMalignancy) -> None:
        """Set `malignant` and `benign` from `malignancy`."""
        self.malignant = malignancy.malignant
        self.benign = malignancy.benign


def find_bundle(model_uri: storage.Uri) -> str:
    """Return the URI of the bundle at `model_uri`, which is a bundle, a run or a sweep."""
    model_uri = storage.normalize_uri(model_uri)
    for uri in (model_uri, storage.join(model_uri, RUN_BUNDLE_DIRECTORY)):
        if storage.get_file_info(storage.join(uri, MANIFEST_FILE)):
            return uri
    problem = "holds no finished model" if storage.exists(model_uri) else "does not exist"
    raise InputError(f"{model_uri} {problem}: make one with `skinray train`")


def read_manifest(model_uri: storage.Uri) -> Manifest:
    """Return the manifest of the bundle at `model_uri`, with its checksum verified and its malignancy resolved."""
    uri = storage.join(find_bundle(model_uri), MANIFEST_FILE)
    document = storage.read_json(uri)
    storage.check_format_version(uri, document, "model", FORMAT_VERSION)
    checksum = document.pop(_CHECKSUM_KEY, None)
    has_checksum = document["format_version"] > 1 or checksum is not None
    if has_checksum and checksum != _compute_checksum(document):
        raise InputError(
            f"{uri} has been changed or damaged since it was saved: copy the model again."
            " To change a model, use `skinray edit`"
        )
    try:
        manifest = Manifest.model_validate(document)
    except ValidationError:
        raise InputError(f"{uri} is damaged, or is not the manifest of a skinray model") from None
    manifest.set_malignancy(manifest.malignancy)
    return manifest


def write_manifest(bundle_uri: storage.Uri, manifest: Manifest) -> None:
    """Write `manifest` and its checksum into the bundle at `bundle_uri`."""
    document = manifest.model_dump(mode="json")
    storage.write_json(storage.join(bundle_uri, MANIFEST_FILE), document | {_CHECKSUM_KEY: _compute_checksum(document)})


def _compute_checksum(document: Mapping[str, object]) -> str:
    """Return the SHA-256 of the parsed `document`, which is independent of key order, indentation and line endings."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
