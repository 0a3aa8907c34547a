"""A linear classifier on pooled features: the baseline for the explainable models."""

import torch.nn.functional as F
from torch import Tensor, nn

from skinray.devices import Tensors
from skinray.models.backbone import Backbone
from skinray.models.base import ExplanationFormatter, Model, compute_topk_mask
from skinray.models.formatting import capitalize_first
from skinray.models.linear_head import PooledLinear, get_class_score_names, mask_to_class
from skinray.models.types import LabelSpace, ModelOutput, Targets


class BlackBox(Model):
    """Each class has one evidence item, whose value is the class's logit without the bias."""

    kind = "blackbox"

    def __init__(self, backbone: Backbone, label_space: LabelSpace, dropout: float) -> None:
        super().__init__(label_space, get_class_score_names(label_space.classes))
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.head = PooledLinear(backbone.feature_dim, len(label_space.classes))

    def forward_head(self, pooled_features: Tensor) -> ModelOutput:
        return ModelOutput(self.head.forward_without_bias(self.dropout(pooled_features)))

    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        return {"diagnosis": F.cross_entropy(output.values + self.head.bias + logit_offsets, targets.labels)}

    def compute_heatmaps(self, regions: Tensor, pooled_features: Tensor) -> Tensor:
        return self.head.compute_activation_maps(regions)

    def compute_logits(self, values: Tensor, inverse_temperature: float = 1.0) -> Tensor:
        return inverse_temperature * (values + self.head.bias)

    def compute_contributions(self, values: Tensor, class_indices: Tensor) -> Tensor:
        return mask_to_class(values, class_indices)

    def select_top_evidence(self, values: Tensor, contributions: Tensor) -> Tensor:
        return compute_topk_mask(values + self.head.bias, 1)

    def build_explanation_formatter(self) -> ExplanationFormatter:
        titles = [capitalize_first(title) for title in self.label_space.titles]
        return lambda class_index, *_: f"{titles[class_index]}, from a plain classifier that gives no reasons."

    def scale_logits(self, inverse_temperature: float) -> None:
        self.head.scale_outputs(inverse_temperature)

    def add_class_bias(self, biases: Tensor) -> None:
        self.head.bias.data += biases
