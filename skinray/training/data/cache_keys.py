"""Every key of the feature cache. Keys name stored files, so changing one orphans the caches that users have."""

import hashlib
import json

from skinray.config import EncoderSettings, Recipe
from skinray.models import Backbone, get_model_class, hash_state_dict

_CACHE_LAYOUT_VERSION = 2


def caches_pixels(recipe: Recipe, backbone: Backbone) -> bool:
    """Return whether the cache holds decoded pixels, because views are drawn online or no stage is frozen."""
    return recipe.augment.fresh or len(backbone.frozen_stages) == 0


def compute_cache_directory_key(recipe: Recipe, dataset_id: str, backbone: Backbone, spatial: bool) -> str:
    """Return the name of the cache directory, which covers everything that its shard files depend on."""
    values: list[object] = [_CACHE_LAYOUT_VERSION, dataset_id, recipe.model.image_size]
    if not caches_pixels(recipe, backbone):
        values += [
            recipe.model.backbone,
            hash_state_dict(backbone.frozen_stages.state_dict()),
            str(backbone.execution_mode),
            recipe.model.feature_stages,
            backbone.grid_size,
            spatial,
            recipe.augment.model_dump(),
        ]
    return _hash_values(values)


def compute_artifact_key(recipe: Recipe, backbone: Backbone, world_size: int) -> str:
    """Return the prefix of the artifacts in a cache directory. It covers what the directory's key omits."""
    if recipe.stage2 or caches_pixels(recipe, backbone):
        return f"{compute_stage1_key(recipe)}-{world_size}-{backbone.execution_mode}"
    return "frozen"


def compute_features_key(recipe: Recipe) -> str:
    """Return a key that is equal for recipes whose frozen stages compute the same features. It builds no model."""
    encoder_settings = recipe.model.model_dump(include=EncoderSettings.model_fields.keys() - {"dropout", "mirrors"})
    spatial = get_model_class(recipe.model).trains_on_regions
    return _hash_values([encoder_settings, spatial, recipe.augment.model_dump(), recipe.precision])


def compute_stage1_key(recipe: Recipe) -> str:
    """Return a key that is equal for recipes that differ only in stage 2."""
    model_class = get_model_class(recipe.model)
    stage1_settings: object
    if model_class.has_own_pretraining:
        stage1_settings = recipe.model.model_dump(exclude=set(model_class.stage2_only_settings))
    else:
        shortcut_settings = recipe.shortcuts.model_dump(exclude={"artefacts"})
        stage1_settings = [shortcut_settings, recipe.prior, recipe.fine_tuning.model_dump()]
    return _hash_values([stage1_settings, recipe.train.model_dump(), recipe.seed, compute_features_key(recipe)])


def _hash_values(values: list[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]
