"""The record of each epoch, and a run's `history.json`."""

from dataclasses import dataclass
from typing import Any, Self

from skinray import storage

HISTORY_FILE = "history.json"


@dataclass(frozen=True)
class EpochResult:
    stage: str
    epoch: int
    """Counted from 1 in each stage."""
    losses: dict[str, float]
    """Each weighted loss term's mean over the epoch's steps."""
    images_per_second: float
    validation_metrics: dict[str, float | None]
    score: float
    """What selects the best epoch: the mean of the metrics in the stage's `select`."""

    @property
    def total_loss(self) -> float:
        return sum(self.losses.values())

    def to_json(self) -> dict[str, Any]:
        """Return the fields as `history.json`, checkpoints and the cache store them."""
        return {
            "stage": self.stage,
            "epoch": self.epoch,
            "losses": self.losses,
            "images_per_second": self.images_per_second,
            "val": self.validation_metrics,
            "score": self.score,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            stage=fields["stage"],
            epoch=fields["epoch"],
            losses=fields["losses"],
            images_per_second=fields["images_per_second"],
            validation_metrics=fields["val"],
            score=fields["score"],
        )


@dataclass(frozen=True)
class TrainingHistory:
    epochs: list[EpochResult]
    best_epoch: EpochResult
    """The epoch of the last stage whose weights were kept. Its validation metrics are those after calibration."""


def write_history(run_uri: storage.Uri, history: TrainingHistory) -> None:
    fields = {"best": history.best_epoch.to_json(), "epochs": [epoch.to_json() for epoch in history.epochs]}
    storage.write_json(storage.join(run_uri, HISTORY_FILE), fields)


def read_history(run_uri: storage.Uri) -> TrainingHistory | None:
    """Return the history of the run at `run_uri`, or None if it has none."""
    history_uri = storage.join(run_uri, HISTORY_FILE)
    if not storage.exists(history_uri):
        return None
    fields = storage.read_json(history_uri)
    epochs = [EpochResult.from_json(epoch) for epoch in fields["epochs"]]
    return TrainingHistory(epochs, EpochResult.from_json(fields["best"]))
