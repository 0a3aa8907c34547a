"""Converts a source to a DATASET. The driver holds only labels and hashes, and the executor's tasks handle pixels."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skinray import storage
from skinray.datasets import (
    FINGERPRINT_COLUMNS,
    SPLITS,
    ClassMalignancy,
    DataQualityReport,
    Dataset,
    DatasetSummary,
    Malignancy,
    ShardInfo,
    get_class_title,
    get_concept_column,
    infer_malignancy,
    override_malignancy,
    resolve_malignancy,
)
from skinray.errors import InputError
from skinray.images import DEFAULT_MAX_SIDE
from skinray.preparation.file_index import FileIndex
from skinray.preparation.leakage import assign_splits, check_given_split
from skinray.preparation.output_directory import (
    DatasetDirectory,
    check_dataset_directory,
    get_shard_name,
    lock_dataset_directory,
)
from skinray.preparation.ray_executor import BatchTask, MapBatches, start_ray_executor
from skinray.preparation.readers import check_input_location, read_source
from skinray.preparation.records import ColumnOptions, Source
from skinray.preparation.sample_table import (
    INTERNAL_PREFIX,
    attach_masks,
    build_sample_table,
    check_not_empty,
    get_mask_columns,
)
from skinray.preparation.shard_writer import ROWS_PER_SHARD, stage_batch, write_shard
from skinray.preparation.splits import Fold

# Called with the name of a stage, the number of images completed, and the total.
ProgressCallback = Callable[[str, int, int], None]

_MIN_MAX_SIDE = 32


def prepare(
    source: storage.Uri,
    format: str,
    out: storage.Uri,
    seed: int = 0,
    masks: storage.Uri | None = None,
    *,
    images: storage.Uri | None = None,
    columns: ColumnOptions | None = None,
    malignant: Sequence[str] = (),
    benign: Sequence[str] = (),
    fold: Fold | None = None,
    resplit: bool = False,
    max_side: int = DEFAULT_MAX_SIDE,
    on_progress: ProgressCallback = lambda stage, completed, total: None,
    executor: AbstractContextManager[MapBatches] | None = None,
) -> Dataset:
    """Write `source` as a dataset at `out`, which must be new, empty or an earlier dataset.

    The parameters are the options of `skinray prepare`. `executor` provides the function that maps a task over batches,
    and is Ray by default.
    """
    source_uri = storage.normalize_uri(source)
    output_uri = storage.normalize_uri(out)
    masks_uri, images_uri = (storage.normalize_uri(uri) if uri else None for uri in (masks, images))
    format = format.strip().lower()
    if max_side < _MIN_MAX_SIDE:
        raise InputError(f"--max-side must be at least {_MIN_MAX_SIDE}, not {max_side}")
    if masks_uri:
        check_input_location(masks_uri)
    check_dataset_directory(output_uri)

    excluded_directories = [output_uri, *filter(None, [masks_uri])]
    parsed = read_source(source_uri, format, columns or ColumnOptions(), images_uri, excluded_directories)
    if masks_uri:
        attach_masks(parsed, FileIndex(masks_uri))
    if resplit or fold:
        _discard_given_split(parsed)
    image_root = images_uri or (storage.get_parent(source_uri) if storage.get_file_info(source_uri) else source_uri)
    samples, other_columns = build_sample_table(parsed, image_root, seed)
    parsed.records.clear()  # `samples` holds the same data in a fifth of the memory
    check_given_split(samples, parsed.has_official_split)
    malignancy = override_malignancy(_get_default_malignancy(samples, parsed), malignant, benign)

    with lock_dataset_directory(output_uri) as directory, executor or start_ray_executor() as map_batches:
        runner = _StageRunner(map_batches, on_progress)
        samples = _stage_images(samples, parsed, directory, max_side, runner)
        assignment = assign_splits(samples, parsed.has_official_split, seed, fold)
        samples = samples.append_column("group", [assignment.groups]).append_column("split", [assignment.splits])
        label_columns = ["id", "label", "group", "split", *map(get_concept_column, parsed.concepts)]
        dataset_id = _compute_dataset_id(samples.select(label_columns), samples["_digest"], parsed.is_synthetic)
        shard_columns = [*label_columns, "width", "height", *FINGERPRINT_COLUMNS, *other_columns, "_row"]
        shards = _write_shards(samples.select(shard_columns), directory, dataset_id, runner)

        labels = samples["label"].to_pylist()
        classes = sorted(set(labels))
        counts = Counter(zip(assignment.splits, labels, strict=True))
        dropped = {reason: sorted(ids) for reason, ids in sorted(parsed.dropped.items()) if ids}
        summary = DatasetSummary(
            id=dataset_id,
            source=format,
            seed=seed,
            max_side=max_side,
            synthetic=parsed.is_synthetic,
            classes=classes,
            titles={name: get_class_title(name) for name in classes},
            malignant=[name for name in classes if name in malignancy.malignant],
            benign=[name for name in classes if name in malignancy.benign],
            concepts=list(parsed.concepts),
            other_columns=other_columns,
            counts={split: {name: counts[split, name] for name in classes} for split in SPLITS},
            drops={reason: len(ids) for reason, ids in dropped.items()},
            notes=parsed.notes + assignment.notes,
            shards=shards,
        )
        report = DataQualityReport(
            dropped=dropped, duplicates=assignment.duplicates, conflicts=assignment.conflicts, leaks=assignment.leaks
        )
        directory.commit(summary, report)
    return Dataset(output_uri, summary)


@dataclass(frozen=True)
class _StageRunner:
    map_batches: MapBatches
    on_progress: ProgressCallback

    def run(self, stage: str, task: BatchTask, batches: list[pa.Table]) -> pa.Table:
        """Run `task` on each of `batches` and concatenate the results, which have one row per input row."""
        total = sum(map(len, batches))
        completed = 0
        results = []
        self.on_progress(stage, completed, total)
        for result in self.map_batches(task, batches):
            results.append(result)
            completed += len(result)
            self.on_progress(stage, completed, total)
        # Copy the results, or each of thousands of small tables would pin a block of Ray's object store.
        return pa.concat_tables(results).combine_chunks()


def _discard_given_split(source: Source) -> None:
    if any(record.split for record in source.records):
        source.notes.append("The source's own split was discarded.")
        for record in source.records:
            record.split = None


def _get_default_malignancy(samples: pa.Table, source: Source) -> ClassMalignancy:
    """Partition the classes by what `source` states, and else by name. A malignant name is never overruled."""
    stated = source.stated_malignancy
    classes = sorted(pc.unique(samples["label"]).to_pylist())
    malignant = [name for name in classes if Malignancy.MALIGNANT in (stated.get(name), infer_malignancy(name))]
    return resolve_malignancy(classes, malignant, [name for name in classes if stated.get(name) is Malignancy.BENIGN])


def _stage_images(
    samples: pa.Table, source: Source, directory: DatasetDirectory, max_side: int, runner: _StageRunner
) -> pa.Table:
    """Return the rows of `samples` whose image is readable, with its metadata. Add the others to `source.dropped`."""
    samples = samples.append_column("_row", [np.arange(len(samples))])
    mask_columns = get_mask_columns(source)
    batches = _split_into_batches(samples.select(["_row", "_uri", *(INTERNAL_PREFIX + name for name in mask_columns)]))
    task = partial(stage_batch, staging_uri=directory.staging_uri, mask_columns=mask_columns, max_side=max_side)
    metadata = runner.run("Reading images", task, batches).sort_by("_row").drop_columns("_row")
    for name in metadata.column_names:
        samples = samples.append_column(name, metadata[name])

    for row in samples.select(["id", "_drop_reason"]).drop_null().to_pylist():
        source.dropped[row["_drop_reason"]].append(row["id"])
    if bad_mask_count := pc.sum(samples["_bad_mask_count"]).as_py():
        source.notes.append(f"Masks left out as unreadable, or shaped unlike their image: {bad_mask_count:,}.")
    samples = samples.filter(samples["_drop_reason"].is_null())
    check_not_empty(len(samples), source)
    return samples


def _write_shards(
    samples: pa.Table, directory: DatasetDirectory, dataset_id: str, runner: _StageRunner
) -> list[ShardInfo]:
    shards = []
    batches = []
    for split in SPLITS:
        for index, batch in enumerate(_split_into_batches(samples.filter(pc.field("split") == split))):
            name = get_shard_name(split, index, dataset_id)
            shards.append(ShardInfo(name=name, split=split, rows=len(batch)))
            batches.append(batch.append_column("_shard", [[storage.join(directory.uri, name)] * len(batch)]))
    runner.run("Writing shards", partial(write_shard, staging_uri=directory.staging_uri), batches)
    return shards


def _split_into_batches(table: pa.Table) -> list[pa.Table]:
    return [table.slice(start, ROWS_PER_SHARD) for start in range(0, len(table), ROWS_PER_SHARD)]


def _compute_dataset_id(labels: pa.Table, image_digests: pa.ChunkedArray, is_synthetic: bool) -> str:
    """Hash `labels` and `image_digests` in row order, which determines the shard layout."""
    digest = hashlib.sha256(json.dumps([labels.column_names, is_synthetic, ROWS_PER_SHARD]).encode())
    for batch in _split_into_batches(labels):
        digest.update(json.dumps(batch.to_pydict()).encode())
    digest.update(b"".join(image_digests.to_pylist()))
    return digest.hexdigest()[:16]
