"""Prometheus metrics of Ray workers. Ray exports each name with the prefix `ray_`."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from ray.util import metrics

_LATENCY_BUCKETS_SECONDS = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30]
_BATCH_SIZE_BUCKETS = [2.0**exponent for exponent in range(8)]


class TrainingMetrics:
    """The loss and throughput gauges of the run `run_name`."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        tag_keys = ("run", "stage")
        self._loss = metrics.Gauge("skinray_training_loss", "The last epoch's loss", tag_keys)
        self._throughput = metrics.Gauge("skinray_training_images_per_second", "The last epoch's throughput", tag_keys)

    def record_epoch(self, stage: str, total_loss: float, images_per_second: float) -> None:
        """Set the gauges of `stage` to the values of its latest epoch."""
        tags = {"run": self._run_name, "stage": stage}
        self._loss.set(total_loss, tags)
        self._throughput.set(images_per_second, tags)


class ScoringMetrics:
    """The image counter, tagged with the scoring `path`, and the histograms of latency and batch size."""

    def __init__(self, path: Literal["batch", "serve"]) -> None:
        self._path = path
        self._image_counter = metrics.Counter("skinray_images", "Images scored", ("path", "status"))
        self.latency = metrics.Histogram(
            "skinray_latency_seconds", "From a request's arrival to its stored rows", _LATENCY_BUCKETS_SECONDS
        )
        self.batch_size = metrics.Histogram("skinray_batch_size", "Images per forward pass", _BATCH_SIZE_BUCKETS)

    def count_images(self, statuses: Iterable[str]) -> None:
        """Increment the image counter once for each of `statuses`."""
        for status, image_count in Counter(statuses).items():
            self._image_counter.inc(image_count, {"path": self._path, "status": status})
