"""Assigns each image to a split, and checks a split that the source provides for leakage."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from skinray.datasets import SPLITS, find_duplicate_pairs, label_connected_components
from skinray.errors import InputError
from skinray.preparation.groups import find_groups, find_mixed_groups
from skinray.preparation.messages import format_truncated_list
from skinray.preparation.splits import Fold, add_validation_split, draw_fold_split, draw_random_split

_MAX_REPORTED_LEAKS = 10
_MAX_REPORTED_ROWS = 6


@dataclass(frozen=True)
class SplitAssignment:
    """`groups` and `splits` have one item per row. The other fields are those of `DataQualityReport`."""

    groups: list[str]
    splits: list[str]
    duplicates: list[list[str]]
    conflicts: list[dict[str, str]]
    leaks: list[dict[str, str]]
    notes: list[str]


def check_given_split(samples: pa.Table, is_official: bool) -> None:
    """Raise InputError if the source's split is incomplete or leaks a group. This reads no image, so it fails early."""
    given_splits = samples["_split"].to_pylist()
    if not any(given_splits):
        return
    if unassigned := [index for index, split in enumerate(given_splits) if split is None]:
        raise InputError(
            f"some images have a split and {len(unassigned):,} have none: {_format_rows(samples, unassigned)}. "
            "Give a split to all of them or to none"
        )
    if not is_official:
        _check_no_leaks(samples, find_groups(samples), "one patient, lesion, group or augmented photograph")


def assign_splits(samples: pa.Table, is_official: bool, seed: int, fold: Fold | None) -> SplitAssignment:
    """Group `samples` and split them: by `fold`, else as the source did, else at random.

    A given split that leaks is refused, unless `is_official`, in which case its leaks are reported.
    """
    ids, labels, given_splits = (samples[column].to_pylist() for column in ("id", "label", "_split"))
    duplicate_pairs = find_duplicate_pairs(samples)
    duplicate_sets = label_connected_components(len(samples), duplicate_pairs).tolist()
    groups = find_groups(samples, duplicate_pairs)
    notes: list[str] = []

    duplicates = sorted(sorted(ids[index] for index in indices) for indices in find_mixed_groups(duplicate_sets, ids))
    conflicts = _find_disagreements(duplicate_sets, ids, labels)
    if duplicates:
        notes.append(f"Sets of duplicate images: {len(duplicates):,}, such as {' = '.join(duplicates[0][:3])}.")
    if conflicts:
        notes.append(f"Duplicates with conflicting labels, all kept: {_format_disagreements(conflicts)}.")

    leaks = []
    if fold:
        splits = draw_fold_split(groups, labels, seed, fold)
        notes.append(f"The test split is fold {fold.index} of {fold.count} (counted from 0).")
    elif not any(given_splits):
        splits = draw_random_split(groups, labels, seed)
    else:
        if not is_official:
            _check_no_leaks(samples, groups, "copies of one image, or the groups that they join,")
        if leaks := _find_disagreements(groups, ids, given_splits):
            examples = _format_disagreements(leaks)
            notes.append(f"The official split is kept, but it leaks groups or duplicates: {examples}.")
        splits = given_splits
        if "train" in given_splits and "val" not in given_splits:
            splits = add_validation_split(groups, labels, given_splits, seed)
            notes.append(f"The source has no val split, so {splits.count('val'):,} images of train became one.")
    notes += _describe_imbalance(groups, labels, splits)
    return SplitAssignment(groups, splits, duplicates, conflicts, leaks, notes)


def _check_no_leaks(samples: pa.Table, groups: list[str], group_description: str) -> None:
    given_splits = samples["_split"].to_pylist()
    leaks = sorted(find_mixed_groups(groups, given_splits), key=lambda indices: groups[indices[0]])
    if not leaks:
        return
    lines = []
    for indices in leaks[:_MAX_REPORTED_LEAKS]:
        by_split = defaultdict(list)
        for index in indices:
            by_split[given_splits[index]].append(index)
        clauses = (f"{split} has {_format_rows(samples, by_split[split])}" for split in SPLITS if split in by_split)
        lines.append(f"  {groups[indices[0]]}: {'; '.join(clauses)}")
    if len(leaks) > _MAX_REPORTED_LEAKS:
        lines.append(f"  and {len(leaks) - _MAX_REPORTED_LEAKS:,} more")
    raise InputError(
        f"the given split leaks: it puts {group_description} in more than one split. "
        "Move these rows together, or pass --resplit to draw a new split.\n" + "\n".join(lines)
    )


def _format_rows(samples: pa.Table, indices: list[int]) -> str:
    rows = samples.select(["id", "_line"]).take(indices).sort_by([("_line", "ascending"), ("id", "ascending")])
    names = [row["id"] + (f" (row {row['_line']})" if row["_line"] else "") for row in rows.to_pylist()]
    return format_truncated_list(names, _MAX_REPORTED_ROWS)


def _find_disagreements(groups: Sequence[str | int], ids: list[str], values: list[str]) -> list[dict[str, str]]:
    """Return a map of id to value for each group whose rows differ in `values`."""
    mixed = (sorted((ids[index], values[index]) for index in indices) for indices in find_mixed_groups(groups, values))
    return [dict(pairs) for pairs in sorted(mixed)]


def _format_disagreements(disagreements: list[dict[str, str]]) -> str:
    """Format each disagreement with one id per distinct value, so that a large group stays short."""
    examples = []
    for values_by_id in disagreements:
        id_by_value = {value: image_id for image_id, value in values_by_id.items()}
        examples.append(" / ".join(f"{image_id} ({value})" for value, image_id in id_by_value.items()))
    return format_truncated_list(examples, 5)


def _describe_imbalance(groups: Sequence[str], labels: Sequence[str], splits: Sequence[str]) -> list[str]:
    """Return notes on classes that a split lacks, and on a group that holds over a quarter of the images."""
    notes = []
    if "train" in splits:
        present = set(zip(splits, labels, strict=True))
        for split in SPLITS:
            if absent := [label for label in sorted(set(labels)) if (split, label) not in present]:
                notes.append(f"The {split} split has no image of: {format_truncated_list(absent, 10)}.")
    name, size = Counter(groups).most_common(1)[0]
    if size > max(20, np.ceil(len(groups) / 4)):
        notes.append(f"One group, {name}, holds {size:,} of the {len(groups):,} images: check that it should.")
    return notes
