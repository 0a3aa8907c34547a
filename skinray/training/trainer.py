"""The `Trainer`: from a recipe and a dataset to a trained model, in a DDP worker, a sweep's trial or any process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from skinray import storage
from skinray.config import OptimizationConfig, Recipe
from skinray.datasets import Dataset, read_shard_images
from skinray.devices import ExecutionMode, configure_malloc, list_execution_modes
from skinray.inference import decode_images
from skinray.metrics import compute_metrics, read_split_targets
from skinray.models import (
    UNLABELLED,
    Model,
    ModelOutput,
    Targets,
    build_model,
    copy_trainable_state,
    load_trainable_state,
)
from skinray.training.calibration import calibrate_model
from skinray.training.callbacks import CallbackList, TrainerCallback
from skinray.training.checkpoint import TrainingState, read_tensor_groups, write_tensor_groups
from skinray.training.data.artifact_cache import ArtifactCache, CacheEntry
from skinray.training.data.cache_keys import compute_artifact_key
from skinray.training.data.feature_cache import CACHED_SPLITS, FeatureCache, ShardStream
from skinray.training.data.loader import BatchLoader, OnlineAugmentation
from skinray.training.data.pooling import fit_standardization, pool_cached_features, pool_image_features
from skinray.training.data.sampler import compute_prior_offsets, subsample_labels
from skinray.training.debiasing import ShortcutMitigation
from skinray.training.distributed import DistributedContext
from skinray.training.history import EpochResult
from skinray.training.label_space import build_label_space
from skinray.training.loop import Stage, TrainingLoop
from skinray.training.regularization import ManifoldMixupClassifier, apply_stochastic_depth


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    history: list[EpochResult]
    best_epoch: EpochResult
    """The epoch of the last stage whose weights `model` has. Its validation metrics are those after calibration."""
    notes: list[str]


@dataclass(frozen=True)
class Trainer:
    """Every rank constructs a trainer with the same arguments, and calls the same methods in the same order.

    `cache_uri` is the directory of the feature cache. With a `checkpoint_uri`, each stage saves a checkpoint in that
    directory and resumes from it.
    """

    recipe: Recipe
    dataset: Dataset
    distributed: DistributedContext
    cache_uri: str
    checkpoint_uri: str | None = None
    callbacks: Sequence[TrainerCallback] = ()

    def fit(self, shard_stream: ShardStream | None = None) -> TrainingResult:
        """Train and calibrate a model. Without a `shard_stream`, each rank reads its own shards."""
        recipe = self.recipe
        model = self.build_model()

        # Run the frozen stages once, or find their output in the cache.
        feature_cache = self.build_feature_cache(model)
        feature_cache.fill(CACHED_SPLITS, self.distributed, self._callback, shard_stream)
        artifact_cache = self._build_artifact_cache(model, feature_cache)
        train_loader = self.build_loader(model, feature_cache, "train")
        val_loader = self.build_loader(model, feature_cache, "val")
        mitigation = ShortcutMitigation(recipe, self.dataset, model, artifact_cache)
        train_loader, notes = mitigation.adjust_for_shortcut(train_loader)

        # A recipe with two stages trains the encoder first, and freezes it.
        encoder_history: list[EpochResult] = []
        if recipe.stage2:
            encoder_history = self._load_or_fit_encoder(model, artifact_cache, train_loader, val_loader)
            train_loader, val_loader = self._pool_encoder_features(model, artifact_cache, train_loader, val_loader)
        else:
            for backbone in model.get_backbones():
                fit_standardization(backbone, train_loader)

        # The last stage trains the model itself.
        labels = subsample_labels(train_loader.targets.labels, model.labelled_fraction, recipe.seed)
        train_loader = mitigation.add_artefact_noise(train_loader.with_labels(labels))
        name, config_key = ("diagnosis", "stage2") if recipe.stage2 else ("training", "train")
        config = recipe.stage2 or recipe.train
        logit_offsets = self._compute_prior_offsets(model, train_loader, config)
        state = self._fit_stage(Stage(name, model, config_key, config, train_loader, val_loader, logit_offsets))

        best_epoch = state.best_epoch
        if recipe.calibrate:
            prior = recipe.compute_class_prior(model.label_space.class_counts)
            calibrate_model(model, val_loader.compute_output(model).values, val_loader.targets.labels, prior)
            metrics = compute_metrics(model, val_loader.compute_output(model), val_loader.targets)
            best_epoch = replace(best_epoch, validation_metrics=metrics)
        self._set_prototype_ids(model)
        return TrainingResult(model, encoder_history + state.history, best_epoch, notes)

    # The model and its data.

    def build_model(self) -> Model:
        """Return the untrained model, initialized from the recipe's seed, on the training device."""
        configure_malloc()
        torch.manual_seed(self.recipe.seed)
        device = self.distributed.device
        label_space, _ = build_label_space(self.recipe, self.dataset)
        model = build_model(self.recipe.model, label_space, self.recipe.model.pretrained).to(device)
        fastest_mode = list_execution_modes(device)[0]
        model.set_execution_mode(fastest_mode if self.recipe.precision == "auto" else ExecutionMode())
        return model.eval()

    def build_feature_cache(self, model: Model) -> FeatureCache:
        return FeatureCache(self.cache_uri, self.recipe, self.dataset, model.backbone, model.trains_on_regions)

    def build_loader(self, model: Model, feature_cache: FeatureCache, split: str) -> BatchLoader:
        """Return the loader of `split`, which must be in `feature_cache`."""
        device = self.distributed.device
        targets = read_split_targets(self.dataset, split, model.label_space).to(device)
        online_augmentation = None
        if feature_cache.stores_pixels:
            settings = self.recipe.augment
            if not model.backbone.supports_any_input_size:
                settings = settings.model_copy(update={"start_size": None})
            encode_pixels = partial(model.backbone.forward_frozen_stages, spatial=model.trains_on_regions)
            online_augmentation = OnlineAugmentation(settings, encode_pixels)
        return BatchLoader(feature_cache.open_split(split, device), targets, self.distributed, online_augmentation)

    def _build_artifact_cache(self, model: Model, feature_cache: FeatureCache) -> ArtifactCache:
        key = compute_artifact_key(self.recipe, model.backbone, self.distributed.world_size)
        return ArtifactCache(storage.join(feature_cache.uri, key), self.distributed)

    def _set_prototype_ids(self, model: Model) -> None:
        if source_indices := model.get_prototype_source_indices():
            model.set_prototype_ids(self.dataset.read_ids("train", source_indices))

    # Stage 1: the encoder.

    def _load_or_fit_encoder(
        self, model: Model, artifact_cache: ArtifactCache, train_loader: BatchLoader, val_loader: BatchLoader
    ) -> list[EpochResult]:
        """Give `model` its trained and frozen encoder, from the cache if possible, and return the encoder's epochs."""

        def fit_encoder() -> CacheEntry:
            fit = self._pretrain_encoder if model.has_own_pretraining else self._fine_tune_encoder
            history = fit(model, train_loader, val_loader)
            weights = copy_trainable_state(model, model.encoder_prefixes)
            return CacheEntry(weights, [epoch.to_json() for epoch in history])

        entry = artifact_cache.get_or_compute("encoder", fit_encoder)
        load_trainable_state(model, entry.tensors, model.encoder_prefixes)
        model.backbone.freeze()
        return [EpochResult.from_json(epoch) for epoch in entry.metadata]

    def _fine_tune_encoder(self, model: Model, train_loader: BatchLoader, val_loader: BatchLoader) -> list[EpochResult]:
        """Fine-tune under a linear classifier, so that recipes with different heads can share the result."""
        recipe = self.recipe
        backbone = model.backbone
        if not recipe.model.tuned_stages:
            return []
        for layer in backbone.trainable_stages.modules():
            # Depthwise filters hold 1% of the weights, and their gradient takes a fifth of a step on the CPU.
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                layer.requires_grad_(False)
        fit_standardization(backbone, train_loader)
        classifier = ManifoldMixupClassifier(backbone, model.label_space, recipe.fine_tuning.mixup).to(model.device)
        logit_offsets = self._compute_prior_offsets(model, train_loader, recipe.train)
        stage = Stage("fine-tuning", classifier, "train", recipe.train, train_loader, val_loader, logit_offsets)
        with apply_stochastic_depth(backbone.trainable_stages, recipe.fine_tuning.stochastic_depth):
            return self._fit_stage(stage).history

    def _pretrain_encoder(self, model: Model, train_loader: BatchLoader, val_loader: BatchLoader) -> list[EpochResult]:
        """Run the model's own stage 1. Its loader has no class labels."""
        objective = model.build_pretraining_objective(self.recipe.seed)
        if objective is None:
            return []
        objective.to(model.device)
        fit_standardization(model.backbone, train_loader)
        loader = train_loader.with_labels(torch.full_like(train_loader.targets.labels, UNLABELLED))
        loader = replace(loader, shortcut_offsets=None)
        stage = Stage(objective.stage_name, objective, "train", self.recipe.train, loader, val_loader, torch.zeros(()))
        state = self._fit_stage(stage)
        objective.on_fit_end()
        return state.history

    def _pool_encoder_features(
        self, model: Model, artifact_cache: ArtifactCache, train_loader: BatchLoader, val_loader: BatchLoader
    ) -> tuple[BatchLoader, BatchLoader]:
        """Return both loaders with the pooled features of the frozen encoder, and standardize to those."""

        def pool_features() -> CacheEntry:
            self._callback.on_progress("tuned features", 0)
            train_features = pool_cached_features(model.backbone, train_loader, self.recipe.augment.views)
            return CacheEntry({"train": train_features, "val": self._pool_with_tta(model, val_loader, "val")})

        features = artifact_cache.get_or_compute(f"features-{self.recipe.model.mirrors}", pool_features).tensors
        model.backbone.fit_standardization(features["train"][0, :, 0])
        return train_loader.with_features(features["train"]), val_loader.with_features(features["val"])

    def _pool_with_tta(self, model: Model, loader: BatchLoader, split: str) -> Tensor:
        """Return the features [1, rows, 1, F] of `split` as inference computes them."""
        if self.recipe.model.mirrors == 1:
            return pool_cached_features(model.backbone, loader, view_count=1)
        features = []
        for shard_uri in self.dataset.get_shard_uris(split):
            pixels = decode_images(read_shard_images(shard_uri), self.recipe.model.image_size)
            features.append(pool_image_features(model.backbone, pixels, self.distributed, tta=True))
        return torch.cat(features)[None, :, None]

    # Any stage.

    def _fit_stage(self, stage: Stage) -> TrainingState:
        checkpoint_uri = self.checkpoint_uri and storage.join(self.checkpoint_uri, f"{stage.name}.safetensors")
        return TrainingLoop(stage, self.recipe.seed, checkpoint_uri, self._callback).run()

    def _compute_prior_offsets(self, model: Model, loader: BatchLoader, config: OptimizationConfig) -> Tensor:
        prior = self.recipe.compute_class_prior(model.label_space.class_counts)
        return compute_prior_offsets(loader.targets.labels, config.balance, prior).to(model.device)

    @property
    def _callback(self) -> TrainerCallback:
        return CallbackList(self.callbacks if self.distributed.is_main_process else ())

    # For sweeps, which cache features, train and test in separate tasks.

    def fill_feature_cache(self, splits: Sequence[str], shard_stream: ShardStream | None = None) -> None:
        """Compute the missing cache files of `splits`, or only of their shards that are in `shard_stream`."""
        self.build_feature_cache(self.build_model()).fill(splits, self.distributed, self._callback, shard_stream)

    def save_result(self, result: TrainingResult, uri: str) -> None:
        """Write the trainable weights and the notes of `result` to the file `uri`."""
        write_tensor_groups(uri, {"model": copy_trainable_state(result.model)}, result.notes)

    def load_result(self, uri: str) -> tuple[Model, list[str]]:
        """Return the model and the notes that `save_result` wrote to `uri`."""
        groups, notes = read_tensor_groups(uri)
        model = self.build_model()
        load_trainable_state(model, groups["model"])
        if self.recipe.stage2:
            model.backbone.freeze()
        self._set_prototype_ids(model)
        return model, notes

    def encode_split(self, model: Model, split: str) -> tuple[ModelOutput, Targets]:
        """Return the output of the trained `model` and the targets for `split`, using the feature cache."""
        feature_cache = self.build_feature_cache(model)
        feature_cache.fill([split], self.distributed, self._callback)
        loader = self.build_loader(model, feature_cache, split)
        if self.recipe.stage2:
            entry = self._build_artifact_cache(model, feature_cache).get_or_compute(
                f"{split}-{self.recipe.model.mirrors}",
                lambda: CacheEntry({split: self._pool_with_tta(model, loader, split)}),
            )
            loader = loader.with_features(entry.tensors[split])
        return loader.compute_output(model), loader.targets
