"""The two batch tasks of `prepare`: transcode images into staging files, and assemble a shard from staged images.

An image's split is known only after all images have been compared. Staging the transcoded copy until then means that
each original is fetched and decoded once.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from skinray import images, storage
from skinray.datasets import FORMAT_VERSION, compute_perceptual_hashes, read_shard, serialize_parquet
from skinray.preparation.records import MISSING_FILE, NOT_AN_IMAGE
from skinray.preparation.sample_table import INTERNAL_PREFIX

ROWS_PER_SHARD = 128
_S3_FETCH_THREAD_COUNT = 8

_IMAGE_METADATA_SCHEMA = pa.schema(
    [
        ("_row", pa.int64()),
        ("_drop_reason", pa.string()),
        ("_bad_mask_count", pa.int32()),
        ("_digest", pa.binary()),
        ("sha256", pa.string()),
        ("phash", pa.binary()),
        ("phash_centre", pa.binary()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)


def stage_batch(batch: pa.Table, staging_uri: str, mask_columns: list[str], max_side: int) -> pa.Table:
    """Write the transcoded images and masks of `batch` to a file in `staging_uri`, and return their metadata."""
    rows = batch.to_pylist()
    first_uri = rows[0]["_uri"]
    # On a node that lacks the driver's disk, every image would otherwise be dropped as missing.
    storage.require_visible(*filter(storage.is_local, (staging_uri, storage.get_parent(first_uri))))
    with ThreadPoolExecutor(1 if storage.is_local(first_uri) else _S3_FETCH_THREAD_COUNT) as pool:
        staged_rows = list(pool.map(lambda row: _transcode_row(row, mask_columns, max_side), rows))
    schema = pa.schema([("_row", pa.int64()), *((name, pa.binary()) for name in ("image", *mask_columns))])
    _write_table(_get_staged_uri(staging_uri, rows[0]["_row"]), pa.Table.from_pylist(staged_rows, schema))
    return pa.Table.from_pylist(staged_rows, _IMAGE_METADATA_SCHEMA)


def write_shard(batch: pa.Table, staging_uri: str) -> pa.Table:
    """Join `batch` with its staged images, write it to the URI in its `_shard` column, and return its `_row` column."""
    row_indices = batch["_row"].combine_chunks()
    staged_tables = []
    for uri in dict.fromkeys(_get_staged_uri(staging_uri, index) for index in row_indices.to_pylist()):
        table = read_shard(uri)
        staged_tables.append(table.filter(pc.is_in(table["_row"], row_indices)))
    staged = pa.concat_tables(staged_tables)
    staged = staged.take(pc.index_in(row_indices, staged["_row"].combine_chunks()))
    columns = {name: table[name] for table in (batch, staged) for name in table.column_names}
    shard = pa.table({name: column for name, column in columns.items() if not name.startswith(INTERNAL_PREFIX)})
    _write_table(batch["_shard"][0].as_py(), shard)
    return batch.select(["_row"])


def _transcode_row(row: dict[str, Any], mask_columns: list[str], max_side: int) -> dict[str, Any]:
    """Return the staged and metadata columns of `row`, or its `_drop_reason`."""
    result: dict[str, Any] = {"_row": row["_row"], "_bad_mask_count": 0}
    try:
        file = images.read_image_file(row["_uri"])
        image, width, height = images.transcode_image(file.data, max_side)
        result["phash"], result["phash_centre"] = compute_perceptual_hashes(image)
    except FileNotFoundError:
        return result | {"_drop_reason": MISSING_FILE}
    except images.ImageError as error:
        return result | {"_drop_reason": NOT_AN_IMAGE if images.is_non_image_file(row["_uri"], error) else str(error)}

    digest = hashlib.sha256(image)
    for column in mask_columns:
        if uri := row[INTERNAL_PREFIX + column]:
            try:
                result[column] = images.transcode_mask(images.read_image_file(uri).data, width, height)
                digest.update(result[column])
            except (FileNotFoundError, images.ImageError):
                result["_bad_mask_count"] += 1
    result |= {"image": image, "width": width, "height": height, "sha256": file.sha256, "_digest": digest.digest()}
    return result


def _get_staged_uri(staging_uri: str, row_index: int) -> str:
    return storage.join(staging_uri, f"_{row_index // ROWS_PER_SHARD}.staged")


def _write_table(uri: str, table: pa.Table) -> None:
    table = table.replace_schema_metadata({"skinray.dataset.format_version": str(FORMAT_VERSION)})
    # Images are already compressed, and column statistics would copy two of them into the footer.
    data = serialize_parquet(
        table, compression="none", use_dictionary=False, write_statistics=False, write_page_checksum=True
    )
    storage.write_bytes(uri, data)
