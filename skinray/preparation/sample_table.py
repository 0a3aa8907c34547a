"""Converts a source's records to one Arrow table, whose row order depends only on the seed and the ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow as pa

from skinray.datasets import (
    CONCEPT_MASK_PREFIX,
    CONCEPT_PREFIX,
    FINGERPRINT_COLUMNS,
    get_class_key,
    get_concept_column,
    get_concept_mask_column,
    is_blank,
    parse_public_id,
)
from skinray.errors import InputError
from skinray.preparation.file_index import FileIndex
from skinray.preparation.messages import format_truncated_list
from skinray.preparation.records import MISSING_FILE, Record, Source
from skinray.preparation.splits import compute_shuffle_key

MAX_IMAGES = 2_000_000
MAX_CLASSES = 1_000
# The prefix of columns that only `prepare` uses. They are not written to shards.
INTERNAL_PREFIX = "_"

_RESERVED_COLUMNS = {"id", "image", "label", "group", "split", "mask", "width", "height", *FINGERPRINT_COLUMNS}
_RESERVED_PREFIXES = (INTERNAL_PREFIX, CONCEPT_PREFIX, CONCEPT_MASK_PREFIX)
_MASK_SUFFIXES = ("_segmentation", "_mask", "_lesion", "")
# A value with a leading zero or over 15 digits is a code, which conversion to a number would change.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")


def attach_masks(source: Source, mask_files: FileIndex) -> None:
    """Give each record of `source` the file in `mask_files` that is named after its id."""
    mask_count = 0
    for record in source.records:
        uri = next(filter(None, (mask_files.find_image(record.id + suffix) for suffix in _MASK_SUFFIXES)), None)
        if uri and uri != record.uri:
            record.masks = {**(record.masks or {}), "mask": uri}
            mask_count += 1
    if source.records and not mask_count:
        hint = mask_files.format_unpack_hint() or f"expected names such as {source.records[0].id}_segmentation.png"
        raise InputError(f"{mask_files.root} holds no mask for any image: {hint}")
    if mask_count < len(source.records):
        source.notes.append(f"{len(source.records) - mask_count:,} of {len(source.records):,} images have no mask.")


def build_sample_table(source: Source, image_root: str, seed: int) -> tuple[pa.Table, list[str]]:
    """Return a table with one row per record of `source`, and the names that `source.other_columns` have in it."""
    records = _assign_unique_ids(source, image_root)
    check_not_empty(len(records), source)
    if len(records) > MAX_IMAGES:
        raise InputError(f"the source has {len(records):,} images, and the limit is {MAX_IMAGES:,}")
    records.sort(key=lambda record: compute_shuffle_key(seed, record.id))

    class_names = _merge_synonyms(Counter(record.label for record in records))
    if merged := [f"{label!r} into {name!r}" for label, name in class_names.items() if label != name]:
        source.notes.append(f"Merged labels that name one class: {format_truncated_list(merged, 10)}.")
    text_columns: dict[str, Sequence[str | None]] = {
        "id": [record.id for record in records],
        "label": [class_names[record.label] for record in records],
        "public_id": [parse_public_id(record.id) for record in records],
    }
    for name in ("uri", "group", "patient", "lesion", "split"):
        text_columns[INTERNAL_PREFIX + name] = [getattr(record, name) for record in records]
    for name in get_mask_columns(source):
        text_columns[INTERNAL_PREFIX + name] = [(record.masks or {}).get(name) for record in records]
    columns = {name: pa.array(values, pa.string()) for name, values in text_columns.items()}
    columns["_line"] = pa.array([record.line for record in records], pa.int32())
    for index, concept in enumerate(source.concepts):
        columns[get_concept_column(concept)] = pa.array([record.concepts[index] for record in records], pa.bool_())

    other_columns = []
    for index, name in sorted(enumerate(source.other_columns), key=lambda item: item[1]):
        while name in _RESERVED_COLUMNS or name in columns or name.startswith(_RESERVED_PREFIXES):
            name = f"source_{name}"
        columns[name] = _build_typed_array([record.other_values[index] for record in records])
        other_columns.append(name)
    return pa.table(columns), other_columns


def get_mask_columns(source: Source) -> list[str]:
    return ["mask", *(map(get_concept_mask_column, source.concepts) if source.is_synthetic else ())]


def check_not_empty(row_count: int, source: Source) -> None:
    """Raise InputError, with the reasons for which `source` dropped rows, if `row_count` is zero."""
    if row_count:
        return
    causes = "; ".join(f"{reason}: {format_truncated_list(ids)}" for reason, ids in source.dropped.items() if ids)
    message = f"the source has no usable image ({causes or 'it lists none'})"
    if source.unpack_hint:
        message += f": {source.unpack_hint}"
    if source.dropped.get(MISSING_FILE):
        message += ". Check that --images names the directory that holds these files"
    raise InputError(message)


def _assign_unique_ids(source: Source, image_root: str) -> list[Record]:
    """Return the records without repeated rows. A file name that is not unique is replaced by the path as the id."""
    records_by_id: defaultdict[str, list[Record]] = defaultdict(list)
    for record in source.records:
        if _is_valid_unicode(record.uri):
            records_by_id[record.id].append(record)
        else:
            source.dropped["file name is not valid UTF-8"].append(ascii(record.uri.removeprefix(f"{image_root}/")))
    unique_records = []
    for same_id_records in records_by_id.values():
        has_several_files = len({record.uri for record in same_id_records}) > 1
        seen_values = set()
        uri_counts = Counter[str]()
        for record in same_id_records:
            group_ids = (record.group, record.patient, record.lesion)
            values = (record.uri, get_class_key(record.label), record.split, group_ids, record.concepts)
            if values in seen_values:
                source.dropped["repeats an earlier row"].append(record.id)
                continue
            seen_values.add(values)
            # Rows that name one file but disagree are all kept, so that the conflict and leak checks report them.
            uri_counts[record.uri] += 1
            name = record.uri.removeprefix(f"{image_root}/") if has_several_files else record.id
            record.id = name if uri_counts[record.uri] == 1 else f"{name}/{uri_counts[record.uri]}"
            unique_records.append(record)
    return unique_records


def _is_valid_unicode(text: str) -> bool:
    return text.isascii() or text == text.encode(errors="replace").decode()


def _merge_synonyms(label_counts: Counter[str]) -> dict[str, str]:
    """Map each label to its class name, which is the most frequent of the labels that have its `get_class_key`."""
    names_by_key: dict[str, str] = {}
    class_names = {
        label: names_by_key.setdefault(get_class_key(label), label)
        for label in sorted(label_counts, key=lambda label: (-label_counts[label], label))
    }
    if len(names_by_key) > MAX_CLASSES:
        raise InputError(f"the labels name {len(names_by_key):,} classes, and the limit is {MAX_CLASSES:,}")
    return class_names


def _build_typed_array(cells: list[str | None]) -> pa.Array:
    """Return `cells` as integers or floats if all that are not blank are numbers, and else as text."""
    values = [None if cell is None or is_blank(cell) else cell for cell in cells]
    distinct_values = set(filter(None, values))
    if distinct_values and all(map(_NUMBER.fullmatch, distinct_values)):
        numbers = pa.array(values, pa.string()).cast(pa.float64())
        are_integers = all(float(value).is_integer() for value in distinct_values)
        return numbers.cast(pa.int64()) if are_integers else numbers
    return pa.array(cells, pa.string())
