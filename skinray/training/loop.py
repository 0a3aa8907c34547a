"""The training loop of one stage: epochs, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skinray import storage
from skinray.config import OptimizationConfig
from skinray.devices import Tensors
from skinray.errors import SkinrayError
from skinray.metrics import compute_mean, compute_metrics
from skinray.models import ModelOutput, Objective, Targets, copy_trainable_state, load_trainable_state
from skinray.training.callbacks import TrainerCallback
from skinray.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from skinray.training.data.loader import BatchLoader
from skinray.training.history import EpochResult
from skinray.training.step import TrainStep

MAX_CHECKPOINT_TIME_FRACTION = 0.05


class DivergenceError(SkinrayError):
    """A loss or a parameter is no longer finite."""


@dataclass(frozen=True)
class Stage:
    name: str
    objective: Objective
    config_key: str
    """The recipe section that `config` comes from: `train` or `stage2`."""
    config: OptimizationConfig
    train_loader: BatchLoader
    val_loader: BatchLoader
    logit_offsets: Tensor


class TrainingLoop:
    """Fits `stage`. With a `checkpoint_uri`, it saves its state there and resumes from it."""

    def __init__(self, stage: Stage, seed: int, checkpoint_uri: str | None, callback: TrainerCallback) -> None:
        self._stage = stage
        self._seed = seed
        self._checkpoint_uri = checkpoint_uri
        self._callback = callback
        self._distributed = stage.train_loader.distributed
        self._train_step = TrainStep(stage.objective, stage.config, stage.logit_offsets, self._distributed)
        self._next_checkpoint_time = 0.0

    def run(self) -> TrainingState:
        """Train until the epoch limit or early stopping, and leave the objective with the best epoch's weights."""
        objective = self._stage.objective
        with _limit_threads(self._stage.train_loader):
            state = self._load_or_initialize_state()
            while not self._should_stop(state):
                result = self._distributed.broadcast_object(self._run_epoch(len(state.history) + 1))
                state.history.append(result)
                if state.best_epoch is result:
                    state.best_weights = copy_trainable_state(objective)
                self._save_checkpoint_if_due(state)
                self._callback.on_epoch_end(result)
                self._callback.on_progress(self._stage.name, result.epoch / self._stage.config.epochs)
        load_trainable_state(objective.eval(), state.best_weights)
        return state

    def _load_or_initialize_state(self) -> TrainingState:
        stage = self._stage
        if self._checkpoint_uri and self._distributed.broadcast_object(storage.exists(self._checkpoint_uri)):
            state = load_checkpoint(self._checkpoint_uri, stage.objective, self._train_step.optimizers)
            self._callback.on_progress(stage.name, len(state.history) / stage.config.epochs)
            self._callback.on_resume(stage.name, len(state.history))
            return state
        stage.objective.eval().on_epoch_end(self._encode_training_split)
        return TrainingState()

    def _should_stop(self, state: TrainingState) -> bool:
        config = self._stage.config
        epoch_count = len(state.history)
        if epoch_count == 0:
            return False
        return epoch_count >= config.epochs or epoch_count - state.best_epoch.epoch >= config.patience

    def _run_epoch(self, epoch: int) -> EpochResult:
        stage = self._stage
        start_time = time.monotonic()
        losses = self._train_epoch(epoch)
        self._check_finite(epoch, losses)
        images_per_second = len(stage.train_loader) / (time.monotonic() - start_time)

        stage.objective.eval().on_epoch_end(self._encode_training_split)
        val_output = stage.val_loader.compute_output(stage.objective)
        metrics = compute_metrics(stage.objective, val_output, stage.val_loader.targets)
        score = compute_mean(metrics.get(name) for name in stage.config.select) or 0.0
        if stage.train_loader.shortcut_offsets is not None:
            # Validation images have the same shortcut, and would select the epoch that relies on it most.
            score = 0.0
        return EpochResult(stage.name, epoch, losses, images_per_second, metrics, score)

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        """Take the steps of `epoch`, and return the mean of each loss term."""
        stage = self._stage
        seeds = np.random.SeedSequence([self._seed, epoch]).generate_state(1 + self._distributed.world_size).tolist()
        # All ranks sample the same batches, and each has its own dropout.
        sampling_seed, *rank_seeds = seeds
        torch.manual_seed(rank_seeds[self._distributed.rank])
        generator = torch.Generator().manual_seed(sampling_seed)

        stage.objective.train()
        step_count = stage.train_loader.count_batches(stage.config)
        loss_sums: Tensors = {}
        batches = stage.train_loader.iter_batches(stage.config, generator, (epoch - 1) / stage.config.epochs)
        for step_index, batch in enumerate(batches):
            progress = (epoch - 1 + (step_index + 0.5) / step_count) / stage.config.epochs
            losses = self._train_step(batch, progress)
            loss_sums = {name: loss + loss_sums.get(name, 0) for name, loss in losses.items()}
            self._callback.on_progress(stage.name, progress)
        return {name: loss_sum.item() / step_count for name, loss_sum in loss_sums.items()}

    def _check_finite(self, epoch: int, losses: dict[str, float]) -> None:
        if all(map(math.isfinite, losses.values())) and self._train_step.has_finite_parameters():
            return
        stage = self._stage
        terms = ", ".join(f"{name} {loss:.3g}" for name, loss in losses.items())
        rates = ", ".join(
            f"{stage.config_key}.{key} (now {getattr(stage.config, key):g})"
            for key in ("learning_rate", "bias_learning_rate", "backbone_learning_rate")
        )
        raise DivergenceError(
            f"{stage.name} diverged in epoch {epoch}, with the losses {terms}: lower {rates} or the loss weights"
        )

    def _encode_training_split(self) -> tuple[ModelOutput, Targets]:
        loader = self._stage.train_loader
        return loader.compute_output(self._stage.objective), loader.targets

    def _save_checkpoint_if_due(self, state: TrainingState) -> None:
        """Save after the last epoch, and otherwise as often as `MAX_CHECKPOINT_TIME_FRACTION` allows."""
        if not (self._checkpoint_uri and self._distributed.is_main_process):
            return
        start_time = time.monotonic()
        if start_time >= self._next_checkpoint_time or self._should_stop(state):
            save_checkpoint(self._checkpoint_uri, self._stage.objective, self._train_step.optimizers, state)
            self._next_checkpoint_time = start_time + (time.monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION


@contextmanager
def _limit_threads(loader: BatchLoader) -> Iterator[None]:
    """Use one thread if `loader` has pooled features.

    A head is too small to gain from more, and on one thread its sums do not depend on the number of cores.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if loader.has_pooled_features else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
