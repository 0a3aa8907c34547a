"""A run's status file, through which a driver on any machine follows the progress of its workers."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field

from skinray import storage
from skinray.training.callbacks import TrainerCallback
from skinray.training.history import EpochResult

WRITE_INTERVAL_SECONDS = 1.0

_DISPLAYED_METRICS = ("balanced_accuracy", "auc", "concept_auc")


@dataclass
class TrainingStatus:
    phase: str = "starting"
    fraction: float = 0.0
    lines: list[str] = field(default_factory=list)
    """The messages since the workers last started."""


class StatusFileCallback(TrainerCallback):
    """Writes the status to `uri` at each new phase or message, and otherwise once per `WRITE_INTERVAL_SECONDS`."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._status = TrainingStatus()
        self._next_write_time = 0.0

    def add_message(self, message: str) -> None:
        self._status.lines.append(message)
        self._write_status()

    def on_progress(self, phase: str, fraction: float) -> None:
        is_new_phase = phase != self._status.phase
        self._status.phase = phase
        self._status.fraction = fraction
        if is_new_phase or time.monotonic() >= self._next_write_time:
            self._write_status()

    def on_resume(self, stage: str, completed_epochs: int) -> None:
        self.add_message(f"Resuming {stage} after epoch {completed_epochs}.")

    def on_epoch_end(self, result: EpochResult) -> None:
        metrics = result.validation_metrics
        summary = ", ".join(
            f"{name} {metrics[name]:.3f}" for name in _DISPLAYED_METRICS if metrics.get(name) is not None
        )
        line = f"{result.stage} epoch {result.epoch}: loss {result.total_loss:.3f}; validation {summary}"
        # The next write includes it. An epoch on cached features can be shorter than a write to S3.
        self._status.lines.append(line)

    def _write_status(self) -> None:
        storage.write_json(self._uri, asdict(self._status))
        self._next_write_time = time.monotonic() + WRITE_INTERVAL_SECONDS


@contextmanager
def poll_status(uri: str, on_status: Callable[[TrainingStatus], None]) -> Iterator[None]:
    """Call `on_status` from a thread with the status at `uri`, periodically during the block and once at its end."""
    stop_event = threading.Event()

    def poll_until_stopped() -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = stop_event.wait(WRITE_INTERVAL_SECONDS / 2)
            with suppress(OSError):
                on_status(TrainingStatus(**storage.read_json(uri)))

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
