"""Recipes small enough to run the real pipeline in seconds, with no download."""

from skinray.config import load_recipe
from skinray.datasets import Dataset
from skinray.devices import CPU
from skinray.models.mica.alignment import Alignment
from skinray.training import DistributedContext, Trainer, TrainerCallback, export_bundle

_COMMON_OVERRIDES = {
    "model.backbone": "resnet10t",
    "model.pretrained": False,
    "model.image_size": 64,
    "train.epochs": 4,
    "train.batch_size": 16,
    "augment.views": 2,
    # The features of random weights are too weak for out-of-distribution detection.
    "abstain": False,
}
_OVERRIDES_BY_KIND = {
    "causalproto": {"model.prototypes_per_class": 3, "model.dictionary_size": 6, "model.latent_size": 16},
    "mica": {"model.latent_size": 16, "train.epochs": 2, "stage2.epochs": 20, "stage2.batch_size": 16},
    "blackbox": {},
}


def build_tiny_overrides(recipe_name, text_encoder=None, **overrides):
    """Return the overrides that make `recipe_name` tiny. In `overrides`, two underscores stand for a key's dot."""
    settings = _COMMON_OVERRIDES | _OVERRIDES_BY_KIND[recipe_name.partition("-")[0]]
    if recipe_name.startswith("mica"):
        settings["model.text_encoder"] = str(text_encoder)
    elif recipe_name.endswith(("-best", "-fast")):
        settings |= {"train.epochs": 2, "stage2.epochs": 4, "augment.start_size": 32}
    return settings | {key.replace("__", "."): value for key, value in overrides.items()}


def build_tiny_recipe(recipe_name, text_encoder=None, **overrides):
    return load_recipe(recipe_name, build_tiny_overrides(recipe_name, text_encoder, **overrides))


def format_set_options(overrides):
    """Return `overrides` as command-line options."""
    return [f"--set={key}={value}" for key, value in overrides.items()]


def build_trainer(recipe, dataset, cache_uri, **options):
    """Return a trainer on the CPU, in this process's process group if it has one."""
    return Trainer(recipe, dataset, DistributedContext.from_process_group(CPU), str(cache_uri), **options)


def build_alignment(model, token_embeddings):
    """Return the stage 1 of the MICA `model` for the given `token_embeddings`, with no text encoder."""
    return Alignment(model.settings, model.backbone, token_embeddings, model.copy_attention_weights)


def train_and_export(recipe_name, overrides, dataset_uri, output_directory):
    """Train a recipe in this process, export it to `output_directory`/model, and return each epoch's losses."""
    recipe = load_recipe(recipe_name, overrides)
    dataset = Dataset.open(dataset_uri)
    result = build_trainer(recipe, dataset, output_directory / "cache").fit()
    export_bundle(result.model, recipe, dataset, [], output_directory / "model")
    return {f"{epoch.stage} {epoch.epoch}": epoch.losses for epoch in result.history}


class InterruptCallback(TrainerCallback):
    """Raises `InterruptedError` after the first epoch of `stage`, or of any stage."""

    def __init__(self, stage=None):
        self.stage = stage

    def on_epoch_end(self, result):
        if self.stage in (None, result.stage):
            raise InterruptedError


class EpochRecorder(TrainerCallback):
    """Collects the epochs that a trainer runs, which exclude those from a checkpoint or the cache."""

    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, result):
        self.epochs.append(result)
