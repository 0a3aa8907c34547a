"""Finds the images of a split that a model has seen, or that belong to a patient or lesion that it has seen."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy
from numpy.typing import NDArray
from torch import Tensor

from skinray.bundle import hash_identifier, read_calibration_data, read_identifiers, read_training_images
from skinray.datasets import FINGERPRINT_COLUMNS, Dataset, find_duplicate_pairs, label_connected_components
from skinray.errors import InputError
from skinray.evaluation.value_matching import match_evidence_values
from skinray.inference import Scorer

Mask = NDArray[np.bool_]

SIGNIFICANCE_LEVEL = 1e-3

# The lesion and patient ids of the ISIC Archive and its collections, normalized. They are unique across datasets.
_PUBLIC_IDENTIFIER = re.compile(r"(ham|bcn|msk\d|il|ip)_\d{7}")
# The source formats that read one public dataset, whose ids are therefore the same in every copy.
_SINGLE_DATASET_SOURCES = {"pad-ufes-20", "derm7pt"}
_MAX_IDENTIFIER_DIGITS = 30


class OverlapCounts(TypedDict):
    """The image counts of an `Overlap`, as `metrics.json` and `audit.json` store them."""

    left_out_trained_on: int
    left_out_validation: int
    left_out_same_group: int
    kept_with_coinciding_id: int


@dataclass(frozen=True)
class Overlap:
    """Disjoint masks over the rows of a split."""

    is_training_image: Mask
    is_validation_image: Mask
    is_same_group: Mask
    """Another image of a training or validation patient, lesion or group."""
    has_coinciding_id: Mask
    """Not excluded: its id equals a training or validation id, but nothing shows that both have one origin."""

    @property
    def is_excluded(self) -> Mask:
        return self.is_training_image | self.is_validation_image | self.is_same_group

    def count_images(self, is_counted: Mask | bool = True) -> OverlapCounts:
        """Return the number of images in each mask, among those that `is_counted` selects."""
        return OverlapCounts(
            left_out_trained_on=int((self.is_training_image & is_counted).sum()),
            left_out_validation=int((self.is_validation_image & is_counted).sum()),
            left_out_same_group=int((self.is_same_group & is_counted).sum()),
            kept_with_coinciding_id=int((self.has_coinciding_id & is_counted).sum()),
        )


def find_overlap(
    dataset: Dataset,
    split: str,
    training_images: pa.Table,
    is_same_source: bool = True,
    is_known_validation_image: Mask | None = None,
) -> Overlap:
    """Return the overlap of `split` of `dataset` with `training_images`, a table of `build_training_image_table`.

    `is_same_source` states that both use the same patient and lesion ids. `is_known_validation_image` marks rows of
    the whole dataset as validation images, for a table that lacks those.

    If `split` is "val" and consists of the validation images, they were requested, so only the training images count.
    """
    table = dataset.read_table(None, ["split", "group", *FINGERPRINT_COLUMNS])
    is_in_split = pc.equal(table["split"], split).to_numpy()
    fingerprints = pa.concat_tables(
        [rows.select(FINGERPRINT_COLUMNS) for rows in (table, training_images)], promote_options="permissive"
    )
    components = label_connected_components(len(fingerprints), find_duplicate_pairs(fingerprints))
    image_keys, seen_image_keys = np.split(components, [len(table)])

    is_training_row = np.ones(len(training_images), bool)
    if "split" in training_images.column_names:
        is_training_row = pc.equal(training_images["split"], "train").to_numpy()
    is_training_image = np.isin(image_keys, seen_image_keys[is_training_row])
    is_validation_image = np.isin(image_keys, seen_image_keys[~is_training_row])
    if is_known_validation_image is not None:
        is_validation_image |= is_known_validation_image
    if split == "val" and (is_validation_image | is_training_image)[is_in_split].all():
        is_validation_image[:] = False
        training_images = training_images.filter(is_training_row)
        seen_image_keys = seen_image_keys[is_training_row]

    seen_row_by_key = {key: row for row, key in enumerate(seen_image_keys.tolist())}
    duplicates = {row: seen_row_by_key[key] for row, key in enumerate(image_keys.tolist()) if key in seen_row_by_key}
    has_seen_id, has_equal_id = _match_identifiers(dataset, training_images, duplicates, is_same_source)
    is_seen_image = is_training_image | is_validation_image
    is_in_seen_group = pc.is_in(table["group"], table["group"].filter(is_seen_image | has_seen_id)).to_numpy()
    return Overlap(
        is_training_image=is_training_image[is_in_split],
        is_validation_image=(is_validation_image & ~is_training_image)[is_in_split],
        is_same_group=(is_in_seen_group & ~is_seen_image)[is_in_split],
        has_coinciding_id=(has_equal_id & ~is_in_seen_group)[is_in_split],
    )


def find_model_overlap(scorer: Scorer, dataset: Dataset, split: str, compute_values: Callable[[], Tensor]) -> Overlap:
    """Return the overlap of `split` of `dataset` with the training and validation images of the model of `scorer`.

    A model of format version 1 has no fingerprints of its validation images, only their evidence values. For such a
    model and another dataset, `compute_values` is called and returns the evidence values of the rows of `split`.
    """
    manifest = scorer.manifest
    training_images = read_training_images(scorer.uri, manifest)
    is_own_dataset = dataset.summary.id == manifest.dataset_id
    is_same_source = dataset.summary.source == manifest.dataset_source in _SINGLE_DATASET_SOURCES
    is_validation_image = None
    if "split" not in training_images.column_names:
        splits = dataset.read_table(None, ["split"])["split"].to_numpy()
        is_validation_image = (splits == "val") & is_own_dataset
        if not is_own_dataset:
            validation_values = read_calibration_data(scorer.uri, manifest).values.numpy()
            is_validation_image[splits == split] = match_evidence_values(
                compute_values().cpu().numpy(), validation_values
            )
    return find_overlap(dataset, split, training_images, is_own_dataset or is_same_source, is_validation_image)


def make_no_images_error(split: str, counts: OverlapCounts) -> InputError:
    """Return the error for a `split` whose images are all excluded, as `counts` details."""
    return InputError(
        f"no {split} image is left: the model was trained on {counts['left_out_trained_on']:,} and validated on"
        f" {counts['left_out_validation']:,}, and {counts['left_out_same_group']:,} show a patient or lesion of those."
        " Use the dataset or fold that the model was trained on, or one with other patients"
    )


def _match_identifiers(
    dataset: Dataset, training_images: pa.Table, duplicates: dict[int, int], is_same_source: bool
) -> tuple[Mask, Mask]:
    """Return which rows of `dataset` have an id of `training_images`, and which have an id that merely equals one.

    Equal ids name the same patient or lesion if `is_same_source`, if they are public ids, if most `duplicates` (rows
    of `dataset` to rows of `training_images`) have equal ids, or if chance does not explain how many are equal.
    """
    identifiers = read_identifiers(dataset)
    # Lesion numbers often restart for each patient.
    identifiers["lesion"] = [
        lesion if patient is None or _is_public(lesion) else None
        for patient, lesion in zip(identifiers["patient"], identifiers["lesion"], strict=True)
    ]
    stored_hashes = {
        kind: training_images[kind].to_pylist() for kind in identifiers.keys() & training_images.column_names
    }
    has_seen_id = np.zeros(dataset.count_rows(), bool)
    has_equal_id = np.zeros(dataset.count_rows(), bool)
    for kind, values in identifiers.items():
        hashes = [value and hash_identifier(value) for value in values]
        is_public = np.array([_is_public(value) for value in values])
        collision_probability = _estimate_collision_probability(values)
        for stored_kind, seen_hashes in stored_hashes.items():
            distinct_hashes = set(seen_hashes) - {None}
            is_equal = np.array([value in distinct_hashes for value in hashes])
            agreements = [
                hashes[row] == seen_hashes[seen_row]
                for row, seen_row in duplicates.items()
                if hashes[row] and seen_hashes[seen_row]
            ]
            equal_count = len(distinct_hashes.intersection(hashes))
            p_value = scipy.stats.binom.sf(equal_count - 1, len(distinct_hashes), collision_probability)
            is_same_namespace = (
                (is_same_source and kind == stored_kind)
                or 2 * sum(agreements) > len(agreements)
                or p_value <= SIGNIFICANCE_LEVEL
            )
            has_seen_id |= is_equal & (is_public | is_same_namespace)
            has_equal_id |= is_equal & (kind == stored_kind)
    return has_seen_id, has_equal_id


def _is_public(identifier: str | None) -> bool:
    return identifier is not None and _PUBLIC_IDENTIFIER.fullmatch(identifier) is not None


def _estimate_collision_probability(identifiers: Sequence[str | None]) -> float:
    """Return the probability that an unrelated id of the same form is among `identifiers`, from their density.

    It is 1 for consecutive numbers and for ids without digits, and near 0 for medical record numbers and UUIDs.
    """
    digit_strings = (re.sub("[^0-9]", "", identifier) for identifier in set(identifiers) if identifier)
    numbers = sorted({int(digits[-_MAX_IDENTIFIER_DIGITS:]) for digits in digit_strings if digits})
    gaps = [following - number for number, following in pairwise(numbers)]
    return math.gcd(*gaps) / median_low(gaps) if gaps else 1.0
