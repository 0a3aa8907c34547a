"""The events that a `Trainer` reports."""

from collections.abc import Sequence

from skinray.training.history import EpochResult


class TrainerCallback:
    """Receives events on the main process only. Override the methods that you need."""

    def on_progress(self, phase: str, fraction: float) -> None:
        """Called when `fraction` of `phase` is complete. A phase is a stage or a pass over the images."""

    def on_resume(self, stage: str, completed_epochs: int) -> None:
        """Called after `stage` has loaded its checkpoint."""

    def on_epoch_end(self, result: EpochResult) -> None:
        """Called after an epoch's validation, and after its checkpoint if one was due."""


class CallbackList(TrainerCallback):
    """Forwards each event to all `callbacks`, in order."""

    def __init__(self, callbacks: Sequence[TrainerCallback]) -> None:
        self._callbacks = callbacks

    def on_progress(self, phase: str, fraction: float) -> None:
        for callback in self._callbacks:
            callback.on_progress(phase, fraction)

    def on_resume(self, stage: str, completed_epochs: int) -> None:
        for callback in self._callbacks:
            callback.on_resume(stage, completed_epochs)

    def on_epoch_end(self, result: EpochResult) -> None:
        for callback in self._callbacks:
            callback.on_epoch_end(result)
