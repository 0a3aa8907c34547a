"""The schema of a recipe. docs/training.md describes each key."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

BACKBONE_STAGE_COUNT = 4

Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
MetricName = Literal["accuracy", "balanced_accuracy", "macro_f1", "auc", "concept_auc"]
METRIC_NAMES: tuple[MetricName, ...] = get_args(MetricName)


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class EncoderSettings(Settings):
    backbone: str = "convnext_tiny.fb_in22k_ft_in1k"
    pretrained: bool = True
    image_size: int = Field(224, ge=32, le=1024)
    tuned_stages: int = Field(0, ge=0, le=BACKBONE_STAGE_COUNT)
    feature_stages: int = Field(BACKBONE_STAGE_COUNT, ge=1, le=BACKBONE_STAGE_COUNT)
    mirrors: Literal[1, 2, 4, 8] = 1
    dropout: DropoutRate = 0.0


class BlackBoxSettings(EncoderSettings):
    kind: Literal["blackbox"] = "blackbox"


class CausalProtoSettings(EncoderSettings):
    kind: Literal["causalproto"] = "causalproto"
    latent_size: int = Field(32, ge=2, le=4096)
    sharpness: PositiveFloat = 4.0
    prototypes_per_class: int = Field(10, ge=1, le=1000)
    dictionary_size: int = Field(50, ge=1, le=10_000)
    lambda1: NonNegativeFloat = 0.1
    lambda2: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 0.5
    critic_steps: PositiveInt = 3
    backdoor: bool = True
    shared_prototypes: bool = False
    shared_trunk: bool = True
    fine_heatmaps: bool = False


class MicaSettings(EncoderSettings):
    kind: Literal["mica"] = "mica"
    text_encoder: str = "google-bert/bert-base-cased"
    latent_size: int = Field(128, ge=2, le=4096)
    tau1: PositiveFloat = 0.25
    tau2: PositiveFloat = 0.2
    tau3: PositiveFloat = 0.1
    lambda1: NonNegativeFloat = 1.0
    lambda2: NonNegativeFloat = 1.0
    lambda3: NonNegativeFloat = 1.0
    equal_texts_match: bool = True
    min_positives: PositiveInt = 5
    bottleneck: bool = True
    beta: NonNegativeFloat = 1.0
    label_share: float = Field(1.0, gt=0, le=1)
    true_concept_share: Fraction = 0.0
    heatmap: Literal["activation", "attention"] = "activation"


class OptimizationConfig(Settings):
    """The optimizer, learning-rate schedule and early stopping of one training stage."""

    epochs: PositiveInt = 30
    batch_size: int = Field(128, ge=2)
    optimizer: Literal["adam", "adamw"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    bias_learning_rate: PositiveFloat = 3e-2
    backbone_learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.05
    warmup: Fraction = 0.05
    balance: Fraction = 0.5
    patience: PositiveInt = 10
    select: list[MetricName] = Field(default=["balanced_accuracy", "auc"], min_length=1)


class AugmentSettings(Settings):
    views: int = Field(2, ge=1, le=64)
    fresh: bool = False
    start_size: int | None = Field(None, ge=32, multiple_of=32)
    flips: bool = True
    rotation: float = Field(0.0, ge=0, le=180)
    zoom: float = Field(0.0, ge=0, le=0.5)
    stretch: float = Field(0.0, ge=0, le=0.5)
    shift: float = Field(0.0, ge=0, le=0.5)
    colour: float = Field(0.0, ge=0, le=0.9)


class ShortcutSettings(Settings):
    artefacts: NonNegativeFloat = 0.0
    discover: bool = False
    agreement: float = Field(0.85, gt=0.5, le=1)


class FineTuningSettings(Settings):
    mixup: NonNegativeFloat = 0.0
    stochastic_depth: DropoutRate = 0.0


ModelSettings = CausalProtoSettings | MicaSettings | BlackBoxSettings


class Recipe(Settings):
    """All settings of a training run. Only `cache` has no effect on the trained model."""

    seed: int = Field(0, ge=0, lt=2**32)
    model: Annotated[ModelSettings, Field(discriminator="kind")]
    train: OptimizationConfig = OptimizationConfig()
    stage2: OptimizationConfig | None = None
    augment: AugmentSettings = AugmentSettings()
    shortcuts: ShortcutSettings = ShortcutSettings()
    fine_tuning: FineTuningSettings = FineTuningSettings()
    calibrate: bool = True
    prior: Literal["uniform", "training"] = "uniform"
    abstain: bool = True
    coverage: float = Field(0.9, gt=0, lt=1)
    precision: Literal["auto", "float32"] = "auto"
    cache: str | None = None

    @model_validator(mode="after")
    def _check_section_compatibility(self) -> Self:
        if self.model.kind == "mica" and self.stage2 is None:
            raise ValueError("a MICA recipe needs a `stage2` section")
        if self.model.mirrors > 1 and self.stage2 is None:
            raise ValueError("`model.mirrors` needs a `stage2` section")
        if self.stage2 and isinstance(self.model, CausalProtoSettings) and not self.model.shared_trunk:
            raise ValueError("a `stage2` section needs `model.shared_trunk`")
        if self.shortcuts.artefacts and self.stage2 is None and self.augment.fresh:
            raise ValueError("`shortcuts.artefacts` with `augment.fresh` needs a `stage2` section")
        if self.fine_tuning != FineTuningSettings() and (self.stage2 is None or self.model.kind == "mica"):
            raise ValueError("`fine_tuning` needs a `stage2` section, and a model other than MICA")
        if self.augment.start_size and not self.augment.fresh:
            raise ValueError("`augment.start_size` needs `augment.fresh`")
        if ("concept_auc" in self.train.select) != (self.model.kind == "mica"):
            raise ValueError("`train.select` must name concept_auc for MICA, and for no other model")
        return self

    def compute_class_prior(self, class_counts: Sequence[int]) -> list[float]:
        """Return the prior that the model's probabilities assume, given each class's training image count."""
        if self.prior == "training":
            return [count / sum(class_counts) for count in class_counts]
        return [1 / len(class_counts) for _ in class_counts]
