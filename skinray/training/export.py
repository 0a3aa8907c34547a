"""Exporting a trained model as a bundle, measured on the forward path that will score."""

import io

import torch
from PIL import Image

from skinray import storage
from skinray.bundle import (
    Bundle,
    BundleContents,
    CalibrationData,
    Manifest,
    ParityCheck,
    build_training_image_table,
    check_execution_modes,
    recalibrate_manifest,
    save_bundle,
    select_execution_mode,
)
from skinray.config import Recipe
from skinray.datasets import Dataset, get_evenly_spaced_indices, read_shard_images
from skinray.images import decode_image
from skinray.inference import forward_images, iter_pixel_batches
from skinray.metrics import compute_metrics, read_split_targets
from skinray.models import Model, OodDetector

PARITY_IMAGE_COUNT = 128
OOD_FIT_IMAGE_COUNT = 512
PROTOTYPE_IMAGE_SIZE = 224


@torch.no_grad()
def export_bundle(model: Model, recipe: Recipe, dataset: Dataset, notes: list[str], uri: storage.Uri) -> Manifest:
    """Freeze `model`, which `recipe` trained on `dataset`, and write it to `uri` with `notes` for its model card."""
    size = recipe.model.image_size
    model.freeze_backbones()
    ood_detector = _fit_ood_detector(model, dataset, size)
    prototype_images = _read_prototype_images(model, dataset)

    def embed_prototypes() -> None:
        if prototype_images:
            model.set_prototype_embeddings(forward_images(model, ood_detector, [prototype_images], size).model_output)

    embed_prototypes()
    parity_checks = _check_parity(model, ood_detector, dataset, size) if recipe.precision == "auto" else {}
    execution_mode = select_execution_mode(model.device, parity_checks)
    if execution_mode != model.backbone.execution_mode:
        model.set_execution_mode(execution_mode)
        embed_prototypes()

    outputs = forward_images(model, ood_detector, map(read_shard_images, dataset.get_shard_uris("val")), size)
    if recipe.abstain:
        ood_detector.fit_threshold(outputs.ood_scores)
    label_space = model.label_space
    targets = read_split_targets(dataset, "val", label_space)
    manifest = Manifest(
        recipe=recipe.model_copy(update={"cache": None}),
        classes=label_space.classes,
        titles=label_space.titles,
        training_counts=label_space.class_counts,
        class_prior=recipe.compute_class_prior(label_space.class_counts),
        malignant=[name for name in label_space.classes if name in dataset.summary.malignant],
        benign=[name for name in label_space.classes if name in dataset.summary.benign],
        concepts=label_space.concepts,
        prototypes=model.prototype_ids,
        abstained_share=(outputs.ood_scores > ood_detector.threshold).float().mean().item(),
        precisions=parity_checks,
        metrics=compute_metrics(model, outputs.model_output, targets.to(model.device)),
        dataset_id=dataset.summary.id,
        dataset_source=dataset.summary.source,
        synthetic=dataset.summary.synthetic,
        notes=notes,
    )
    contents = BundleContents(
        calibration=CalibrationData(outputs.model_output.values.cpu(), targets.labels),
        training_images=build_training_image_table(dataset),
        prototype_images=[_encode_thumbnail(image) for image in prototype_images],
    )
    recalibrate_manifest(manifest, model, contents.calibration)
    return save_bundle(uri, Bundle(manifest, model, ood_detector), contents)


def _fit_ood_detector(model: Model, dataset: Dataset, size: int) -> OodDetector:
    """Return a detector fitted to a sample of the training images, with no threshold yet.

    Test-time augmentation is skipped: it would multiply the cost and barely move the principal components.
    """
    backbone = model.backbone
    chunks = dataset.iter_images("train", get_evenly_spaced_indices(dataset.count_rows("train"), OOD_FIT_IMAGE_COUNT))
    pooled_features = [
        backbone(backbone.forward_frozen_stages(pixels, spatial=False), spatial=False)[:, 0]
        for pixels in iter_pixel_batches(chunks, size, model.device)
    ]
    ood_detector = OodDetector(backbone.deep_feature_dim).to(model.device)
    ood_detector.fit(torch.cat(pooled_features))
    return ood_detector


def _read_prototype_images(model: Model, dataset: Dataset) -> list[bytes]:
    """Return the encoded training image of each prototype of `model`."""
    indices = model.get_prototype_source_indices()
    images = [image for chunk in dataset.iter_images("train", indices) for image in chunk]
    images_by_index = dict(zip(sorted(indices), images, strict=True))
    return [images_by_index[index] for index in indices]


def _check_parity(model: Model, ood_detector: OodDetector, dataset: Dataset, size: int) -> dict[str, ParityCheck]:
    """Return the parity check of each execution mode, on a sample of the validation images."""
    chunks = list(dataset.iter_images("val", get_evenly_spaced_indices(dataset.count_rows("val"), PARITY_IMAGE_COUNT)))
    # The check moves the model between devices, and the detector must follow it.
    checks = check_execution_modes(
        model, lambda: forward_images(model, ood_detector.to(model.device), chunks, size).probabilities
    )
    ood_detector.to(model.device)
    return checks


def _encode_thumbnail(encoded_image: bytes) -> bytes:
    file = io.BytesIO()
    Image.fromarray(decode_image(encoded_image, PROTOTYPE_IMAGE_SIZE).pixels).save(file, "JPEG", quality=90)
    return file.getvalue()
