"""Maps a recipe's `model` section to its model."""

from skinray.config import BlackBoxSettings, CausalProtoSettings, MicaSettings, ModelSettings
from skinray.models.backbone import Backbone
from skinray.models.base import Model
from skinray.models.blackbox import BlackBox
from skinray.models.causalproto import CausalProto
from skinray.models.mica import Mica
from skinray.models.types import LabelSpace

_MODEL_CLASSES: tuple[type[Model], ...] = (CausalProto, Mica, BlackBox)


def get_model_class(settings: ModelSettings) -> type[Model]:
    return next(model_class for model_class in _MODEL_CLASSES if model_class.kind == settings.kind)


def build_model(settings: ModelSettings, label_space: LabelSpace, pretrained: bool) -> Model:
    """Return a new model. With `pretrained`, its backbone has timm's pretrained weights, which may be downloaded."""
    match settings:
        case CausalProtoSettings():
            return CausalProto(settings, label_space, pretrained)
        case MicaSettings():
            return Mica(settings, label_space, pretrained)
        case BlackBoxSettings():
            return BlackBox(Backbone(settings, pretrained), label_space, settings.dropout)


def get_min_concept_positives(settings: ModelSettings) -> int | None:
    """Return how many positive and negative training images a concept needs, or None if the model has no concepts."""
    return settings.min_positives if isinstance(settings, MicaSettings) else None
