"""Verified reads of a bundle's files. None imports torch, so a report does not pay for its memory."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors

from skinray import storage
from skinray.bundle.manifest import Manifest
from skinray.errors import InputError

WEIGHTS_FILE = "weights.safetensors"
MODEL_CARD_FILE = "README.md"
CALIBRATION_FILE = "calibration.safetensors"
TRAINING_IMAGES_FILE = "training_images.parquet"


def read_training_images(bundle_uri: str, manifest: Manifest) -> pa.Table:
    """Return the table of `build_training_image_table`. In format version 1 it has only training fingerprints."""
    data = read_bundle_file(bundle_uri, manifest, TRAINING_IMAGES_FILE)
    try:
        return pq.read_table(pa.BufferReader(data))
    except (pa.ArrowInvalid, OSError) as error:
        raise make_damage_error(bundle_uri, TRAINING_IMAGES_FILE) from error


def read_prototype_image(bundle_uri: str, manifest: Manifest, index: int) -> bytes:
    """Return the JPEG file of prototype `index`."""
    return read_bundle_file(bundle_uri, manifest, get_prototype_path(index))


def read_diagnosis_layer(bundle_uri: str, manifest: Manifest) -> tuple[list[list[float]], list[float]] | None:
    """Return the weights [classes, concepts] and biases of a concept bottleneck, or None if the model has none."""
    if not getattr(manifest.recipe.model, "bottleneck", False):
        return None
    data = read_bundle_file(bundle_uri, manifest, WEIGHTS_FILE)
    try:
        # safetensors.numpy cannot load the file, because NumPy has no bfloat16 for the backbone's tensors.
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        weights, biases = (
            np.frombuffer(tensors[name]["data"], "<f4").reshape(tensors[name]["shape"]).tolist()
            for name in ("diagnosis.weight", "diagnosis.bias")
        )
    except (KeyError, safetensors.SafetensorError) as error:
        raise make_damage_error(bundle_uri, WEIGHTS_FILE) from error
    return weights, biases


def get_prototype_path(index: int) -> str:
    """Return the path of prototype `index`'s image in a bundle."""
    return f"prototypes/{index}.jpg"


def read_bundle_file(bundle_uri: str, manifest: Manifest, path: str) -> bytes:
    """Return the file at `path` in the bundle, verified against its checksum if `manifest` has checksums."""
    try:
        data = storage.read_bytes(storage.join(bundle_uri, path))
    except FileNotFoundError:
        raise InputError(f"{bundle_uri} is damaged: {path} is missing; copy the model again") from None
    if manifest.files and hashlib.sha256(data).hexdigest() != manifest.files.get(path):
        raise make_damage_error(bundle_uri, path)
    return data


def make_damage_error(bundle_uri: str, path: str) -> InputError:
    """Return the error for a damaged file at `path` in the bundle."""
    return InputError(
        f"{storage.join(bundle_uri, path)} has been changed or damaged since it was saved: copy the model again"
    )
