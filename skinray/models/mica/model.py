"""Stage 2, and the exported model: concepts from the frozen encoder, and a diagnosis from the concepts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skinray.config import MicaSettings
from skinray.devices import Tensors
from skinray.errors import InputError
from skinray.models.backbone import Backbone
from skinray.models.base import EncodeDatasetFn, ExplanationFormatter, Model, compute_topk_mask
from skinray.models.linear_head import PooledLinear, get_class_score_names, mask_to_class
from skinray.models.mica import losses
from skinray.models.mica.alignment import NO_CONCEPT_TEXT, Alignment
from skinray.models.mica.explanation import (
    PRESENCE_THRESHOLD,
    format_bottleneck_explanation,
    format_direct_explanation,
)
from skinray.models.mica.text_encoder import embed_texts
from skinray.models.state_dict import register_stored_names
from skinray.models.types import UNLABELLED, LabelSpace, ModelOutput, Targets

TOP_CONCEPT_COUNT = 5


class Mica(Model):
    """An evidence item is a concept. Its value is its probability, and its contribution is that times its weight.

    Without the bottleneck the concepts contribute nothing, and one more item for each class holds the class's score.
    """

    kind = "mica"
    encoder_prefixes = ("backbone.", "region_projection.", "queries")
    has_own_pretraining = True
    stage2_only_settings = ("bottleneck", "beta", "label_share", "true_concept_share", "heatmap", "dropout", "mirrors")
    trains_on_regions = True

    concept_queries: Tensor

    def __init__(self, settings: MicaSettings, label_space: LabelSpace, pretrained: bool) -> None:
        class_score_names = [] if settings.bottleneck else get_class_score_names(label_space.classes)
        super().__init__(label_space, label_space.concepts + class_score_names)
        self.settings = settings
        self.has_concept_bottleneck = settings.bottleneck
        self.labelled_fraction = settings.label_share
        self.concept_count = len(label_space.concepts)
        self.backbone = Backbone(settings, pretrained, grid_stage=-2)
        feature_dim = self.backbone.feature_dim
        self.dropout = nn.Dropout(settings.dropout)
        self.concepts = PooledLinear(feature_dim, self.concept_count)
        diagnosis_input_size = self.concept_count if settings.bottleneck else feature_dim
        self.diagnosis = PooledLinear(diagnosis_input_size, len(label_space.classes))
        self.region_projection = nn.Linear(feature_dim, settings.latent_size).requires_grad_(False)
        self.register_buffer("concept_queries", torch.zeros(self.concept_count, settings.latent_size))
        register_stored_names(self, "mica")

    # The forward pass.

    def forward_head(self, pooled_features: Tensor) -> ModelOutput:
        pooled_features = self.dropout(pooled_features)
        concept_logits = self.concepts(pooled_features)
        class_scores = [] if self.has_concept_bottleneck else [self.diagnosis.forward_without_bias(pooled_features)]
        return ModelOutput(torch.cat([concept_logits.sigmoid(), *class_scores], dim=1), concept_logits)

    def compute_heatmaps(self, regions: Tensor, pooled_features: Tensor) -> Tensor:
        if self.settings.heatmap == "attention":
            projected_regions = self.region_projection(regions)
            heatmaps = losses.compute_attention(projected_regions, self.concept_queries, self.settings.tau2)
        else:
            heatmaps = self.concepts.compute_activation_maps(regions)
        if self.has_concept_bottleneck:
            return heatmaps
        return torch.cat([heatmaps, self.diagnosis.compute_activation_maps(regions)], dim=1)

    def compute_logits(self, values: Tensor, inverse_temperature: float = 1.0) -> Tensor:
        if self.has_concept_bottleneck:
            return inverse_temperature * self.diagnosis.forward(values)
        return inverse_temperature * (values[:, self.concept_count :] + self.diagnosis.bias)

    # Training.

    def build_pretraining_objective(self, seed: int) -> Alignment | None:
        settings = self.settings
        if not (settings.lambda1 or settings.lambda2 or settings.lambda3):
            return None
        token_embeddings = embed_texts(settings.text_encoder, [*self.label_space.concepts, NO_CONCEPT_TEXT])
        torch.manual_seed(seed)
        return Alignment(settings, self.backbone, token_embeddings, self.copy_attention_weights)

    @torch.no_grad()
    def copy_attention_weights(self, region_projection: nn.Linear, concept_queries: Tensor) -> None:
        """Keep stage 1's attention weights, so that attention heatmaps need no text encoder."""
        self.region_projection.load_state_dict(region_projection.state_dict())
        self.concept_queries.copy_(concept_queries)

    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        """Return the terms of Eq. 9.

        `model.true_concept_share` of the diagnosis term uses the true concepts, which trains the weights for
        interventions.
        """

        def compute_diagnosis_loss(values: Tensor) -> Tensor:
            total = F.cross_entropy(self.compute_logits(values) + logit_offsets, targets.labels, reduction="sum")
            return self.settings.beta * total / (targets.labels != UNLABELLED).sum().clamp_min(1)

        assert output.concept_logits is not None
        true_concept_weight = self.settings.true_concept_share if self.has_concept_bottleneck else 0
        terms = {
            "concepts": losses.concept_loss(output.concept_logits, targets.concepts),
            "diagnosis": (1 - true_concept_weight) * compute_diagnosis_loss(output.values),
        }
        if true_concept_weight:
            corrected_values = output.values.where(targets.concepts.isnan(), targets.concepts)
            terms["corrected"] = true_concept_weight * compute_diagnosis_loss(corrected_values)
        return terms

    @torch.no_grad()
    def on_epoch_end(self, encode_dataset: EncodeDatasetFn) -> None:
        """Centre the weights over the classes. No probability changes, and a weight's sign becomes meaningful."""
        self.diagnosis.weight -= self.diagnosis.weight.mean(0)

    def no_weight_decay(self) -> set[str]:
        return {"diagnosis.weight"} if self.has_concept_bottleneck else set()

    # Evidence, calibration and editing.

    def compute_contributions(self, values: Tensor, class_indices: Tensor) -> Tensor:
        if self.has_concept_bottleneck:
            return values * self.diagnosis.weight[class_indices]
        return F.pad(mask_to_class(values[:, self.concept_count :], class_indices), (self.concept_count, 0))

    def select_top_evidence(self, values: Tensor, contributions: Tensor) -> Tensor:
        """Select every concept that is probably present, and the items with the largest absolute contributions."""
        is_present = values[:, : self.concept_count] >= PRESENCE_THRESHOLD
        top_count = TOP_CONCEPT_COUNT if self.has_concept_bottleneck else 1
        is_top = compute_topk_mask(contributions.abs(), top_count)
        return F.pad(is_present, (0, values.shape[1] - self.concept_count)) | is_top

    def build_explanation_formatter(self) -> ExplanationFormatter:
        titles = self.label_space.titles
        concepts = self.label_space.concepts
        if not self.has_concept_bottleneck:
            return lambda class_index, values, _: format_direct_explanation(titles[class_index], concepts, values)
        weights = self.diagnosis.weight.tolist()
        return lambda class_index, values, contributions: format_bottleneck_explanation(
            titles[class_index], concepts, weights[class_index], values, contributions
        )

    def scale_logits(self, inverse_temperature: float) -> None:
        self.diagnosis.scale_outputs(inverse_temperature)

    def add_class_bias(self, biases: Tensor) -> None:
        self.diagnosis.bias.data += biases

    def get_concept_weights(self) -> Tensor:
        if not self.has_concept_bottleneck:
            raise InputError("this MICA model has no bottleneck, so its concepts don't affect its diagnosis")
        return self.diagnosis.weight

    def get_class_biases(self) -> Tensor:
        return self.diagnosis.bias
