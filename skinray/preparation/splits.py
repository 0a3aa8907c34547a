"""Stratified group splits: whole groups are assigned so that each class keeps its proportion in each split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from skinray.errors import InputError

# A class with fewer than three groups fills the splits in this order.
_SPLIT_FRACTIONS = {"train": 0.70, "test": 0.15, "val": 0.15}
_VAL_FRACTION_WITHOUT_TEST = _SPLIT_FRACTIONS["val"] / (_SPLIT_FRACTIONS["train"] + _SPLIT_FRACTIONS["val"])

Partition = TypeVar("Partition")


@dataclass(frozen=True)
class Fold:
    """Selects fold `index` of a grouped k-fold with `count` folds as the test split."""

    index: int
    count: int

    def __post_init__(self) -> None:
        if self.count < 2:
            raise InputError(f"--folds must be at least 2, not {self.count}")
        if not 0 <= self.index < self.count:
            raise InputError(f"--fold must be from 0 to {self.count - 1}, not {self.index}")


def compute_shuffle_key(seed: int, name: str) -> bytes:
    """Return a pseudo-random sort key that depends only on `seed` and `name`."""
    return hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()


def draw_random_split(groups: Sequence[str], labels: Sequence[str], seed: int) -> list[str]:
    """Return each row's split in a 70/15/15 division of `groups`."""
    assignment = _assign_groups(groups, labels, _SPLIT_FRACTIONS, seed)
    return [assignment[group] for group in groups]


def draw_fold_split(groups: Sequence[str], labels: Sequence[str], seed: int, fold: Fold) -> list[str]:
    """Return each row's split, with `fold` as test and the other folds divided into train and val."""
    if (group_count := len(set(groups))) < fold.count:
        raise InputError(f"{fold.count} folds need at least as many groups, and there are {group_count}")
    assignment = _assign_groups(groups, labels, dict.fromkeys(range(fold.count), 1 / fold.count), seed)
    splits = ["test" if assignment[group] == fold.index else "train" for group in groups]
    return add_validation_split(groups, labels, splits, seed)


def add_validation_split(groups: Sequence[str], labels: Sequence[str], splits: Sequence[str], seed: int) -> list[str]:
    """Return `splits` with some groups moved from train to val. The test split is unchanged."""
    indices = [index for index, split in enumerate(splits) if split == "train"]
    fractions = {"train": 1 - _VAL_FRACTION_WITHOUT_TEST, "val": _VAL_FRACTION_WITHOUT_TEST}
    assignment = _assign_groups([groups[i] for i in indices], [labels[i] for i in indices], fractions, seed)
    return [assignment[group] if split == "train" else split for group, split in zip(groups, splits, strict=True)]


def _assign_groups(
    groups: Sequence[str], labels: Sequence[str], fractions: Mapping[Partition, float], seed: int
) -> dict[str, Partition]:
    """Assign each group to the partition that is furthest below its quota of the group's classes (Sainte-Laguë).

    scikit-learn's StratifiedGroupKFold makes only equal folds, and is far slower for the twenty that 70/15/15 needs.
    """
    group_label_counts: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
    for (group, label), count in Counter(zip(groups, labels, strict=True)).items():
        group_label_counts[group].append((label, count))
    label_totals = Counter(labels)
    assigned_counts: dict[Partition, Counter[str]] = {partition: Counter() for partition in fractions}
    partition_sizes = dict.fromkeys(fractions, 0)

    def compute_fill_ratio(partition: Partition, group: str) -> tuple[float, float]:
        # A partition that lacks a class has priority, provided that the group leaves enough of it for the others.
        class_ratio = sum(
            count * (assigned_counts[partition][label] + count / 2) / (fractions[partition] * label_totals[label])
            for label, count in group_label_counts[group]
            if assigned_counts[partition][label] or count * len(fractions) > label_totals[label]
        )
        return class_ratio, partition_sizes[partition] / fractions[partition]

    def get_sort_key(group: str) -> tuple[float, bytes]:
        # Groups that hold a large fraction of a class come first, while small groups can still compensate. The key is
        # coarse because a strict order by size would assign the largest groups identically under every seed.
        weight = max(count / label_totals[label] if count > 1 else 0 for label, count in group_label_counts[group])
        return -round(weight * 4), compute_shuffle_key(seed, f"group:{group}")

    assignment = {}
    for group in sorted(group_label_counts, key=get_sort_key):
        partition = min(fractions, key=lambda candidate: compute_fill_ratio(candidate, group))
        assignment[group] = partition
        for label, count in group_label_counts[group]:
            assigned_counts[partition][label] += count
            partition_sizes[partition] += count
    return assignment
