"""Loading and saving a bundle, with verification of each file."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from skinray import storage
from skinray.bundle.files import (
    CALIBRATION_FILE,
    MODEL_CARD_FILE,
    TRAINING_IMAGES_FILE,
    WEIGHTS_FILE,
    get_prototype_path,
    make_damage_error,
    read_bundle_file,
)
from skinray.bundle.manifest import FORMAT_VERSION, Manifest, find_bundle, read_manifest, write_manifest
from skinray.bundle.model_card import render_model_card
from skinray.datasets import serialize_parquet
from skinray.errors import InputError
from skinray.metrics import Metrics, compute_conformal_thresholds, compute_diagnosis_metrics
from skinray.models import (
    OOD_DETECTOR_PREFIX,
    LabelSpace,
    Model,
    OodDetector,
    build_model,
    hash_state_dict,
    is_backbone_stage_key,
)

_READ_THREADS = 16
# The recipe keys that enter a model's id.
_PREDICTIVE_SETTINGS = {
    "kind",
    "image_size",
    "feature_stages",
    "backdoor",
    "shared_prototypes",
    "bottleneck",
    "heatmap",
    "fine_heatmaps",
    "mirrors",
}


@dataclass(frozen=True)
class Bundle:
    """The part of a stored model that scoring needs."""

    manifest: Manifest
    model: Model
    ood_detector: OodDetector


class CalibrationData(NamedTuple):
    """The validation images' evidence values [images, E] and class indices [images]."""

    values: Tensor
    labels: Tensor


@dataclass(frozen=True)
class BundleContents:
    """The part of a stored model that editing, evaluation and reports need."""

    calibration: CalibrationData
    training_images: pa.Table
    prototype_images: list[bytes]


def load_bundle(model_uri: storage.Uri) -> Bundle:
    """Return the model at `model_uri`, frozen and on the CPU. Raises InputError if any of its files is damaged."""
    uri = find_bundle(model_uri)
    manifest = read_manifest(uri)
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        weights_file = pool.submit(read_bundle_file, uri, manifest, WEIGHTS_FILE)
        for _ in pool.map(partial(read_bundle_file, uri, manifest), sorted(manifest.files.keys() - {WEIGHTS_FILE})):
            pass  # reading a file verifies it

    label_space = LabelSpace(manifest.classes, manifest.titles, manifest.training_counts, manifest.concepts)
    # Initialization draws random weights, which must not advance the caller's generator.
    with torch.random.fork_rng(devices=[]):
        model = build_model(manifest.recipe.model, label_space, pretrained=False)
    ood_detector = OodDetector(model.backbone.deep_feature_dim)
    try:
        tensors = safetensors.torch.load(weights_file.result())
        model_state = {name: tensor for name, tensor in tensors.items() if not name.startswith(OOD_DETECTOR_PREFIX)}
        model.load_exported_state(model_state, manifest.prototypes)
        ood_detector.load_state_dict({name: tensors[OOD_DETECTOR_PREFIX + name] for name in ood_detector.state_dict()})
    except (LookupError, RuntimeError, safetensors.SafetensorError) as error:
        raise make_damage_error(uri, WEIGHTS_FILE) from error
    # Format version 1 has no checksums, so its id is the only check.
    if not manifest.files and _compute_model_id(manifest, model, tensors) != manifest.id:
        raise InputError(f"{uri} has been changed or damaged since it was saved: copy the model again")
    return Bundle(manifest, model.requires_grad_(False).eval(), ood_detector)


def save_bundle(uri: storage.Uri, bundle: Bundle, contents: BundleContents) -> Manifest:
    """Write `bundle` and `contents` to `uri`, and return the stored manifest, with its id and checksums."""
    state = bundle.model.state_dict() | bundle.ood_detector.state_dict(prefix=OOD_DETECTOR_PREFIX)
    tensors = {name: _convert_for_storage(name, tensor) for name, tensor in state.items()}
    manifest = bundle.manifest.model_copy()
    manifest.format_version = FORMAT_VERSION
    manifest.id = _compute_model_id(manifest, bundle.model, tensors)
    files = {
        WEIGHTS_FILE: safetensors.torch.save(tensors),
        MODEL_CARD_FILE: render_model_card(manifest).encode(),
        CALIBRATION_FILE: safetensors.torch.save(contents.calibration._asdict()),
        TRAINING_IMAGES_FILE: serialize_parquet(contents.training_images),
        **{get_prototype_path(index): image for index, image in enumerate(contents.prototype_images)},
    }
    for path, data in files.items():
        storage.write_bytes(storage.join(uri, path), data)
    manifest.files = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    write_manifest(uri, manifest)
    return manifest


@torch.no_grad()
def recalibrate_manifest(manifest: Manifest, model: Model, calibration: CalibrationData) -> None:
    """Set the thresholds, drift baseline and diagnosis metrics of `manifest` from `model` on `calibration`."""
    probabilities = model.compute_probabilities(calibration.values.to(model.device)).cpu().numpy()
    labels = calibration.labels.numpy()
    diagnosis_counts = np.bincount(probabilities.argmax(1), minlength=len(manifest.classes))
    manifest.thresholds = compute_conformal_thresholds(labels, probabilities, manifest.recipe.coverage)
    manifest.diagnosed_shares = (diagnosis_counts / len(probabilities)).tolist()
    manifest.metrics |= cast(Metrics, compute_diagnosis_metrics(labels, probabilities))


def read_calibration_data(bundle_uri: str, manifest: Manifest) -> CalibrationData:
    """Return the calibration data of the bundle at `bundle_uri`, whose manifest is `manifest`."""
    try:
        return CalibrationData(**safetensors.torch.load(read_bundle_file(bundle_uri, manifest, CALIBRATION_FILE)))
    except safetensors.SafetensorError as error:
        raise make_damage_error(bundle_uri, CALIBRATION_FILE) from error


def _convert_for_storage(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor` on the CPU, in bfloat16 if `name` is a floating-point tensor of a backbone stage."""
    dtype = torch.bfloat16 if is_backbone_stage_key(name) and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype).contiguous()


def _compute_model_id(manifest: Manifest, model: Model, stored_tensors: Mapping[str, Tensor]) -> str:
    """Return the hash of everything that affects predictions. A changed id rescores every archive."""
    predictive_tensors = {
        name: tensor for name, tensor in stored_tensors.items() if not name.startswith(model.auxiliary_prefixes)
    }
    hashed_values = [
        hash_state_dict(predictive_tensors),
        manifest.recipe.model.model_dump(include=_PREDICTIVE_SETTINGS),
        [manifest.classes, manifest.concepts, manifest.prototypes, manifest.thresholds],
    ]
    return hashlib.sha256(json.dumps(hashed_values, sort_keys=True).encode()).hexdigest()[:16]
