"""The Ray Data pipeline that streams the dataset's shards to the training workers.

Several of Ray's own processes import this module, so it imports no torch.
"""

from collections.abc import Iterator
from typing import Any

import ray.data
import ray.train

from skinray.datasets import read_shard_images

DATASET_NAME = "shards"


class UnevenSplitDataConfig(ray.train.DataConfig):
    """Gives every row to a worker. Ray's default drops rows so that each worker gets the same number."""

    def configure(self, datasets: Any, world_size: int, worker_handles: Any, worker_node_ids: Any, **_: Any) -> Any:
        splits = datasets[DATASET_NAME].streaming_split(world_size, equal=False, locality_hints=worker_node_ids)
        return [{DATASET_NAME: split} for split in splits]


def build_shard_dataset(shard_uris: list[str], reader_count: int) -> ray.data.Dataset:
    """Return a dataset with one row of encoded images for each of `shard_uris`, read by `reader_count` tasks."""
    uris = ray.data.from_items([{"shard": uri} for uri in shard_uris], override_num_blocks=len(shard_uris))
    dataset: ray.data.Dataset = uris.map(
        _read_shard, num_cpus=0.25, compute=ray.data.TaskPoolStrategy(size=reader_count)
    )
    dataset.set_name("training-shards")
    # Otherwise Ray merges small blocks, and one worker gets all the shards.
    dataset.context.target_min_block_size = 0
    return dataset


def iter_worker_shards() -> Iterator[tuple[str, list[bytes]]]:
    """Yield the URI and the encoded images of each shard that Ray assigns to the calling worker."""
    shards = ray.train.get_dataset_shard(DATASET_NAME)
    for batch in shards.iter_batches(batch_size=1, batch_format="pyarrow", prefetch_batches=0):
        yield batch["shard"][0].as_py(), batch["images"][0].as_py()


def _read_shard(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"images": read_shard_images(row["shard"])}
