"""`skinray audit`: a model's sensitivity to artefacts, and the faithfulness and location of its heatmaps."""

import io
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from skinray import storage
from skinray.datasets import ARTEFACTS, Dataset, get_evenly_spaced_indices, read_shard_images
from skinray.errors import InputError
from skinray.evaluation.evaluate import open_split
from skinray.evaluation.output_directory import AUDIT_FILE, AUDIT_OUTPUT, DICTIONARY_DIRECTORY
from skinray.evaluation.overlap import Overlap, OverlapCounts, find_model_overlap, make_no_images_error
from skinray.images import decode_image
from skinray.inference import Scorer, decode_images
from skinray.models import concatenate_tensors

OCCLUDED_FRACTIONS = (0.1, 0.2, 0.4)
DICTIONARY_IMAGE_COUNT = 512
NEIGHBOUR_COUNT = 6
THUMBNAIL_SIZE = 96

_RANDOM_SALIENCY_GRID = (4, 4)


class ArtefactTest(TypedDict):
    flip_rate: float
    probability_change: float


class DeletionTest(TypedDict):
    """The diagnosis's mean probability at each `removed` fraction, for the `highlighted` and for `random` regions."""

    removed: list[float]
    highlighted: list[float]
    random: list[float]
    advantage: float
    interval: list[float]
    beats_random: bool


class LocalizationTest(TypedDict):
    """Means over the `n` images that have a lesion mask."""

    n: int
    heat_inside: float
    peak_inside: float
    area: float


class DictionaryEntry(TypedDict):
    """An entry of the confounder dictionary. `picture` is the path of the thumbnails of its `nearest` images."""

    entry: int
    share: float
    classes: dict[str, int]
    nearest: list[str]
    picture: str


class AuditReport(OverlapCounts):
    """The content of `audit.json`."""

    model_id: str
    dataset_id: str
    split: str
    n: int
    synthetic: bool
    artefacts: dict[str, ArtefactTest]
    deletion: DeletionTest
    lesion: LocalizationTest | None
    dictionary: list[DictionaryEntry]


class _Localization(NamedTuple):
    saliency_inside: float
    is_peak_inside: bool
    lesion_area: float


@dataclass(frozen=True)
class _Measurements:
    """The measurements of one chunk of B images."""

    probabilities: Tensor  # [B, C]
    probabilities_by_artefact: dict[str, Tensor]  # [B, C]
    salient_occlusion_confidence: Tensor  # [B, OCCLUDED_FRACTIONS]
    random_occlusion_confidence: Tensor  # [B, OCCLUDED_FRACTIONS]
    localizations: list[_Localization]  # of the images that have a mask


@torch.no_grad()
def audit_model(
    model_uri: storage.Uri,
    dataset_uri: storage.Uri,
    output_uri: storage.Uri,
    split: str = "test",
    max_image_count: int = 200,
) -> AuditReport:
    """Audit the model at `model_uri`, write the report to `output_uri`, and return it. Labels are not needed.

    Up to `max_image_count` images are spaced evenly over those of `split` that do not overlap the model's training or
    validation data.
    """
    if max_image_count < 2:
        raise InputError(f"an audit needs at least 2 images, and --images is {max_image_count}")
    dataset = open_split(dataset_uri, split)
    with storage.lock_output_directory(output_uri, AUDIT_OUTPUT) as uri:
        report, files = _audit_split(Scorer(model_uri), dataset, split, max_image_count)
        storage.initialize_output_directory(uri, AUDIT_OUTPUT)
        _remove_previous_audit(uri)
        for path, data in files.items():
            storage.write_bytes(storage.join(uri, path), data)
        storage.write_json(storage.join(uri, AUDIT_FILE), report)
    return report


def occlude_top_regions(pixels: Tensor, saliency: Tensor, fraction: float) -> Tensor:
    """Return `pixels` with the `fraction` of highest `saliency` [B, height, width] set to each image's mean colour."""
    thresholds = saliency.flatten(1).kthvalue(round((1 - fraction) * saliency[0].numel())).values
    is_occluded = saliency > thresholds[:, None, None]
    return torch.where(is_occluded[..., None], pixels.float().mean((1, 2), keepdim=True).byte(), pixels)


def upsample_heatmaps(heatmaps: Tensor, size: int) -> Tensor:
    """Return `heatmaps` [B, rows, columns] resized to [B, `size`, `size`]."""
    return F.interpolate(heatmaps[:, None].float(), size, mode="bicubic")[:, 0]


def _audit_split(
    scorer: Scorer, dataset: Dataset, split: str, max_image_count: int
) -> tuple[AuditReport, dict[str, bytes]]:
    """Return the report, and the content of its image files by path."""
    overlap = _find_audit_overlap(scorer, dataset, split)
    candidate_rows = np.flatnonzero(~overlap.is_excluded)
    if not len(candidate_rows):
        raise make_no_images_error(split, overlap.count_images())
    rows = candidate_rows[get_evenly_spaced_indices(len(candidate_rows), max_image_count)].tolist()
    chunks = zip(dataset.iter_images(split, rows), dataset.iter_column_values(split, rows, "mask"), strict=True)
    generator = np.random.default_rng(0)
    measurements = [_measure_chunk(scorer, images, masks, generator) for images, masks in chunks]

    probabilities = torch.cat([chunk.probabilities for chunk in measurements])
    probabilities_by_artefact = concatenate_tensors([chunk.probabilities_by_artefact for chunk in measurements])
    entries, files = _inspect_dictionary(scorer, dataset, "train" if dataset.count_rows("train") else split)
    report: AuditReport = {
        "model_id": scorer.manifest.id,
        "dataset_id": dataset.summary.id,
        "split": split,
        "n": len(rows),
        **overlap.count_images(),
        "synthetic": dataset.summary.synthetic or scorer.manifest.synthetic,
        "artefacts": {name: _summarize_artefact(probabilities, probabilities_by_artefact[name]) for name in ARTEFACTS},
        "deletion": _summarize_deletion(probabilities, measurements),
        "lesion": _summarize_localization([item for chunk in measurements for item in chunk.localizations]),
        "dictionary": entries,
    }
    return report, files


def _find_audit_overlap(scorer: Scorer, dataset: Dataset, split: str) -> Overlap:
    """Return the images of `split` to exclude. None is excluded if the model's own training split was requested."""
    if split == "train" and dataset.summary.id == scorer.manifest.dataset_id:
        empty_mask = np.zeros(dataset.count_rows(split), bool)
        return Overlap(empty_mask, empty_mask, empty_mask, empty_mask)
    chunks = map(read_shard_images, dataset.get_shard_uris(split))
    return find_model_overlap(scorer, dataset, split, lambda: scorer.forward_images(chunks).model_output.values)


def _remove_previous_audit(uri: str) -> None:
    """Remove an earlier audit's report and thumbnails from the directory `uri`."""
    storage.remove(storage.join(uri, AUDIT_FILE))
    for name in storage.list_names(storage.join(uri, DICTIONARY_DIRECTORY)):
        if re.fullmatch(r"\d+\.jpg", name):
            storage.remove(storage.join(uri, DICTIONARY_DIRECTORY, name))


def _measure_chunk(
    scorer: Scorer, images: list[bytes], masks: list[bytes | None], generator: np.random.Generator
) -> _Measurements:
    """Score the encoded `images` unchanged, with each artefact, and with regions occluded."""
    size = scorer.manifest.image_size
    pixels = decode_images(images, size)
    probabilities, saliency = _compute_saliency(scorer, pixels)
    saliency = upsample_heatmaps(saliency, size)
    # As smooth as a heatmap, because scattered cells would damage an image more than one region of equal area.
    random_saliency = upsample_heatmaps(torch.from_numpy(generator.random((len(pixels), *_RANDOM_SALIENCY_GRID))), size)
    probabilities_by_artefact = {}
    for name, draw_artefact in ARTEFACTS.items():
        altered_pixels = np.stack([draw_artefact(image, generator) for image in pixels.numpy()])
        probabilities_by_artefact[name] = _compute_probabilities(scorer, torch.from_numpy(altered_pixels))
    measure_occlusion = partial(_measure_occlusion, scorer, pixels, probabilities.argmax(1))
    return _Measurements(
        probabilities=probabilities,
        probabilities_by_artefact=probabilities_by_artefact,
        salient_occlusion_confidence=measure_occlusion(saliency),
        random_occlusion_confidence=measure_occlusion(random_saliency),
        localizations=[
            _measure_localization(image_saliency, mask)
            for image_saliency, mask in zip(saliency, masks, strict=True)
            if mask is not None
        ],
    )


def _compute_probabilities(scorer: Scorer, pixels: Tensor) -> Tensor:
    return torch.cat([scorer.forward_pixels(batch).probabilities for batch in torch.split(pixels, scorer.batch_size)])


def _compute_saliency(scorer: Scorer, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of `pixels`, and the contribution-weighted sum of their top evidence's heatmaps."""
    probabilities = []
    saliency = []
    for batch in torch.split(pixels, scorer.batch_size):
        outputs = scorer.forward_pixels(batch)
        diagnoses = outputs.probabilities.argmax(1).to(scorer.device)
        weights = scorer.model.get_heatmap_weights(outputs.contributions.to(scorer.device), diagnoses).cpu()
        probabilities.append(outputs.probabilities)
        saliency.append(((weights * outputs.is_top_evidence)[:, :, None, None] * outputs.heatmaps).sum(1))
    return torch.cat(probabilities), torch.cat(saliency)


def _measure_occlusion(scorer: Scorer, pixels: Tensor, diagnoses: Tensor, saliency: Tensor) -> Tensor:
    """Return the probability of `diagnoses` [B] once each of OCCLUDED_FRACTIONS is occluded by `saliency`."""
    columns = [
        _compute_probabilities(scorer, occlude_top_regions(pixels, saliency, fraction)).gather(1, diagnoses[:, None])
        for fraction in OCCLUDED_FRACTIONS
    ]
    return torch.cat(columns, 1)


def _measure_localization(saliency: Tensor, encoded_mask: bytes) -> _Localization:
    """Compare one image's above-average `saliency` with its lesion mask."""
    is_inside = torch.from_numpy(decode_image(encoded_mask, len(saliency)).pixels[:, :, 0] > 127)
    excess_saliency = (saliency - saliency.mean()).clamp_min(0) + 1e-12
    return _Localization(
        saliency_inside=float(excess_saliency[is_inside].sum() / excess_saliency.sum()),
        is_peak_inside=bool(is_inside.flatten()[saliency.argmax()]),
        lesion_area=float(is_inside.float().mean()),
    )


def _summarize_artefact(probabilities: Tensor, altered_probabilities: Tensor) -> ArtefactTest:
    return ArtefactTest(
        flip_rate=(probabilities.argmax(1) != altered_probabilities.argmax(1)).float().mean().item(),
        probability_change=(probabilities - altered_probabilities).abs().amax(1).mean().item(),
    )


def _summarize_deletion(probabilities: Tensor, measurements: list[_Measurements]) -> DeletionTest:
    salient_confidence = torch.cat([chunk.salient_occlusion_confidence for chunk in measurements])
    random_confidence = torch.cat([chunk.random_occlusion_confidence for chunk in measurements])
    advantages = (random_confidence - salient_confidence).mean(1)
    advantage = advantages.mean().item()
    margin = 1.96 * advantages.std().nan_to_num(1).item() / math.sqrt(len(advantages))
    initial_confidence = probabilities.amax(1).mean().item()
    return DeletionTest(
        removed=[0.0, *OCCLUDED_FRACTIONS],
        highlighted=[initial_confidence, *salient_confidence.mean(0).tolist()],
        random=[initial_confidence, *random_confidence.mean(0).tolist()],
        advantage=advantage,
        interval=[advantage - margin, advantage + margin],
        beats_random=advantage > margin,
    )


def _summarize_localization(localizations: list[_Localization]) -> LocalizationTest | None:
    if not localizations:
        return None
    saliency_inside, peak_inside, area = np.mean(localizations, axis=0).tolist()
    return LocalizationTest(n=len(localizations), heat_inside=saliency_inside, peak_inside=peak_inside, area=area)


def _inspect_dictionary(scorer: Scorer, dataset: Dataset, split: str) -> tuple[list[DictionaryEntry], dict[str, bytes]]:
    """Return the dictionary entries that images of `split` use, most used first, and their thumbnails by path."""
    if not scorer.model.has_dictionary:
        return [], {}
    rows = get_evenly_spaced_indices(dataset.count_rows(split), DICTIONARY_IMAGE_COUNT)
    images = [image for chunk in dataset.iter_images(split, rows) for image in chunk]
    table = dataset.read_table(split, ["id", "label"]).take(rows)
    distances = scorer.model.compute_dictionary_distances(scorer.forward_images([images]).model_output).cpu()
    nearest_entries = distances.argmin(1).numpy()
    entries = []
    files = {}
    for entry, count in Counter(nearest_entries.tolist()).most_common():
        neighbours = distances[:, entry].argsort()[:NEIGHBOUR_COUNT].tolist()
        path = f"{DICTIONARY_DIRECTORY}/{entry}.jpg"
        files[path] = _render_thumbnails([images[index] for index in neighbours])
        entries.append(
            DictionaryEntry(
                entry=entry,
                share=count / len(rows),
                classes=dict(Counter(table["label"].filter(nearest_entries == entry).to_pylist()).most_common()),
                nearest=table["id"].take(neighbours).to_pylist(),
                picture=path,
            )
        )
    return entries, files


def _render_thumbnails(images: list[bytes]) -> bytes:
    """Return one JPEG that shows the encoded `images` side by side."""
    file = io.BytesIO()
    Image.fromarray(np.hstack(list(decode_images(images, THUMBNAIL_SIZE).numpy()))).save(file, "JPEG")
    return file.getvalue()
