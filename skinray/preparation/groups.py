"""Groups the images that must share a split: those of one patient or lesion, and all copies of one image."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from skinray.datasets import find_equal_value_pairs, label_connected_components, normalize_identifier

# In order of precedence for naming a group.
_ID_COLUMNS = ("_group", "_patient", "_lesion")


def find_groups(samples: pa.Table, duplicate_pairs: np.ndarray | None = None) -> list[str]:
    """Return the group name of each row of `samples`. `duplicate_pairs` holds [pairs, 2] indices of duplicates."""
    image_ids = samples["id"].to_pylist()
    given_ids = [samples[column].to_pylist() for column in _ID_COLUMNS]
    groups, patients, lesions = ([value and normalize_identifier(value) for value in ids] for ids in given_ids)
    owners = [patient or group for patient, group in zip(patients, groups, strict=True)]
    originals = list(map(_get_roboflow_original, image_ids))
    key_columns = (groups, patients, _drop_reused_lesion_ids(lesions, owners), originals)
    pairs = [find_equal_value_pairs(pa.chunked_array([keys], pa.string())) for keys in key_columns]
    if duplicate_pairs is not None:
        pairs.append(duplicate_pairs)
    components = label_connected_components(len(samples), np.concatenate(pairs)).tolist()
    names = _name_components(components, [*given_ids, originals, image_ids])
    return [names[component] for component in components]


def find_mixed_groups(groups: Sequence[Hashable], values: Sequence[object]) -> list[list[int]]:
    """Return the row indices of each group whose rows differ in `values`."""
    first_values: dict[Hashable, object] = {}
    mixed_groups = {
        group for group, value in zip(groups, values, strict=True) if first_values.setdefault(group, value) != value
    }
    indices = defaultdict(list)
    for index, group in enumerate(groups):
        if group in mixed_groups:
            indices[group].append(index)
    return list(indices.values())


def _get_roboflow_original(image_id: str) -> str | None:
    """Return NAME for an id of the form NAME.rf.HASH, which Roboflow gives to each augmented copy of a photograph."""
    original, separator, _ = image_id.partition(".rf.")
    return original.rpartition("/")[2] if separator else None


def _drop_reused_lesion_ids(lesions: list[str | None], owners: list[str | None]) -> list[str | None]:
    """Return `lesions` without the ids that several `owners` have: lesion ids often restart for each patient."""
    owner_counts = Counter(lesion for lesion, owner in set(zip(lesions, owners, strict=True)) if owner)
    return [
        None if owner and owner_counts[lesion] > 1 else lesion for lesion, owner in zip(lesions, owners, strict=True)
    ]


def _name_components(components: list[int], id_columns: list[list[str | None]]) -> dict[int, str]:
    """Name each component uniquely, after its smallest id in the first of `id_columns` where it has one."""
    best_candidates: dict[int, tuple[int, str]] = {}
    for component, ids in zip(components, zip(*id_columns, strict=True), strict=True):
        candidate = next((precedence, value) for precedence, value in enumerate(ids) if value)
        best_candidates[component] = min(best_candidates.get(component, candidate), candidate)
    names: dict[int, str] = {}
    used_names: set[str] = set()
    for component in sorted(best_candidates, key=best_candidates.__getitem__):
        name = best_candidates[component][1]
        while name in used_names:  # patient 12 is not lesion 12 or image 12
            name += "'"
        used_names.add(name)
        names[component] = name
    return names
