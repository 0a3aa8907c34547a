"""The networks, their losses and their evidence. Nothing here uses Ray or storage."""

from skinray.models.backbone import Activations, Backbone, is_spatial
from skinray.models.base import EncodeDatasetFn, ExplanationFormatter, Model, Objective, PretrainingObjective
from skinray.models.blackbox import BlackBox
from skinray.models.factory import build_model, get_min_concept_positives, get_model_class
from skinray.models.ood_detector import OodDetector
from skinray.models.state_dict import (
    OOD_DETECTOR_PREFIX,
    copy_trainable_state,
    hash_state_dict,
    is_backbone_stage_key,
    load_trainable_state,
)
from skinray.models.types import UNLABELLED, HeatmapOutput, LabelSpace, ModelOutput, Targets, concatenate_tensors

__all__ = [
    "OOD_DETECTOR_PREFIX",
    "UNLABELLED",
    "Activations",
    "Backbone",
    "BlackBox",
    "EncodeDatasetFn",
    "ExplanationFormatter",
    "HeatmapOutput",
    "LabelSpace",
    "Model",
    "ModelOutput",
    "Objective",
    "OodDetector",
    "PretrainingObjective",
    "Targets",
    "build_model",
    "concatenate_tensors",
    "copy_trainable_state",
    "get_min_concept_positives",
    "get_model_class",
    "hash_state_dict",
    "is_backbone_stage_key",
    "is_spatial",
    "load_trainable_state",
]
