"""Runs the per-batch tasks of `prepare` on Ray Data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from skinray.cluster import connect_to_cluster
from skinray.errors import SkinrayError, wrap_worker_error

BatchTask = partial[pa.Table]
# The signature of the built-in `map`, except that results may arrive in any order.
MapBatches = Callable[[BatchTask, list[pa.Table]], Iterator[pa.Table]]


@contextmanager
def start_ray_executor() -> Iterator[MapBatches]:
    """Connect to Ray, or start it locally, and yield a function that maps a task over batches there."""
    with connect_to_cluster():
        yield _map_batches


def _map_batches(task: BatchTask, batches: list[pa.Table]) -> Iterator[pa.Table]:
    import ray.data
    from ray.exceptions import RayTaskError, WorkerCrashedError

    blocks = ray.data.from_arrow(batches)
    blocks.context.raise_original_map_exception = True
    # By default Ray Data retries indefinitely a batch that kills its worker.
    results = blocks.map_batches(
        task.func, fn_kwargs=task.keywords, batch_size=None, batch_format="pyarrow", max_retries=3
    )
    results.set_name(f"skinray-prepare-{task.func.__name__}")
    try:
        yield from results.iter_batches(batch_size=None, batch_format="pyarrow")
    except RayTaskError as error:
        if isinstance(error.cause, OSError):
            raise error.cause from None
        raise wrap_worker_error("a preparation worker failed", error) from None
    except WorkerCrashedError:
        raise SkinrayError("preparing failed: a Ray worker died repeatedly, most likely for lack of memory") from None
