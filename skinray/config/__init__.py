"""Recipe settings and their YAML files."""

from skinray.config.loader import (
    build_recipe,
    build_unknown_key_error,
    convert_validation_error,
    load_recipe,
    parse_overrides,
    read_config_file,
)
from skinray.config.schema import (
    BACKBONE_STAGE_COUNT,
    METRIC_NAMES,
    AugmentSettings,
    BlackBoxSettings,
    CausalProtoSettings,
    EncoderSettings,
    FineTuningSettings,
    MetricName,
    MicaSettings,
    ModelSettings,
    OptimizationConfig,
    Recipe,
    Settings,
    ShortcutSettings,
)

__all__ = [
    "BACKBONE_STAGE_COUNT",
    "METRIC_NAMES",
    "AugmentSettings",
    "BlackBoxSettings",
    "CausalProtoSettings",
    "EncoderSettings",
    "FineTuningSettings",
    "MetricName",
    "MicaSettings",
    "ModelSettings",
    "OptimizationConfig",
    "Recipe",
    "Settings",
    "ShortcutSettings",
    "build_recipe",
    "build_unknown_key_error",
    "convert_validation_error",
    "load_recipe",
    "parse_overrides",
    "read_config_file",
]
