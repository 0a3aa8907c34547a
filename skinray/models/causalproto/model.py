"""The network: a causal branch that is matched with class prototypes, and a spurious branch with its dictionary."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skinray.config import CausalProtoSettings
from skinray.devices import Tensors
from skinray.errors import InputError
from skinray.models.backbone import Activations, Backbone, is_spatial
from skinray.models.base import EncodeDatasetFn, ExplanationFormatter, Model, compute_topk_mask
from skinray.models.causalproto import losses
from skinray.models.causalproto.explanation import TOP_PROTOTYPE_COUNT, format_explanation
from skinray.models.causalproto.vclub import Critic
from skinray.models.state_dict import register_stored_names
from skinray.models.types import LabelSpace, ModelOutput, Targets


class CausalProto(Model):
    """An evidence item is a prototype. Its value is its scaled distance in Eq. 4, and its contribution its term there.

    The intermediates of an output are the unit latents `causal` and `spurious`.
    """

    kind = "causalproto"
    auxiliary_prefixes = ("spurious", "critic", "source_rows")
    has_dictionary = True

    prototype_classes: Tensor
    source_indices: Tensor
    inverse_temperature: Tensor
    class_biases: Tensor

    def __init__(self, settings: CausalProtoSettings, label_space: LabelSpace, pretrained: bool) -> None:
        super().__init__(label_space, evidence_names=[])
        self.settings = settings
        latent_size = settings.latent_size
        class_count = len(label_space.classes)
        self.backbone = Backbone(settings, pretrained, grid_stage=-2 if settings.fine_heatmaps else -1)
        self.spurious_backbone = None if settings.shared_trunk else copy.deepcopy(self.backbone)
        self.dropout = nn.Dropout(settings.dropout)
        self.causal = nn.Linear(self.backbone.feature_dim, latent_size)
        # The latent is normalized, so the initial weights are noise that only larger learned weights can outweigh.
        nn.init.normal_(self.causal.weight, std=0.05 / math.sqrt(self.backbone.feature_dim))
        nn.init.zeros_(self.causal.bias)
        self.spurious = nn.Linear(self.backbone.feature_dim, latent_size)
        self.critic = Critic(latent_size)

        # Prototypes are distinct images, so a small class has fewer.
        prototype_counts = torch.tensor(label_space.class_counts).clamp_max(settings.prototypes_per_class)
        self.register_buffer("prototype_classes", torch.repeat_interleave(prototype_counts))
        self.register_buffer("source_indices", torch.zeros_like(self.prototype_classes))
        self.set_prototype_ids([str(index) for index in range(len(self.prototype_classes))])
        self.prototypes = nn.Parameter(F.normalize(torch.randn(len(self.prototype_classes), latent_size)))
        # Not a parameter: if it is learned, it grows until the few images of a rare class are memorized.
        self.register_buffer("inverse_temperature", torch.tensor(settings.sharpness))
        self.register_buffer("class_biases", torch.zeros(class_count))

        entry_count = 0 if settings.shared_prototypes else settings.dictionary_size
        self.dictionary = nn.Parameter(F.normalize(torch.randn(entry_count, latent_size)))
        self.context = nn.Linear(latent_size, class_count, bias=False)
        register_stored_names(self, "causalproto")

    # The forward pass.

    def forward_head(self, pooled_features: Tensor) -> ModelOutput:
        causal = F.normalize(self.causal(self.dropout(pooled_features)))
        values = self.inverse_temperature * self._compute_prototype_distances(causal)
        return ModelOutput(values, intermediates={"causal": causal})

    def forward_auxiliary(self, output: ModelOutput, activations: Activations, pooled_features: Tensor) -> ModelOutput:
        if self.spurious_backbone is not None:
            pooled_features = self.spurious_backbone(activations, is_spatial(activations)).mean(1)
        spurious = F.normalize(self.spurious(pooled_features))
        return replace(output, intermediates=output.intermediates | {"spurious": spurious})

    def compute_heatmaps(self, regions: Tensor, pooled_features: Tensor) -> Tensor:
        """Return heatmaps whose means are the cosine similarities between the image and the prototypes."""
        similarities = self.causal(regions) @ F.normalize(self.prototypes).T
        heatmaps: Tensor = similarities.mT / self.causal(pooled_features).norm(dim=1)[:, None, None]
        return heatmaps

    def compute_logits(self, values: Tensor, inverse_temperature: float = 1.0) -> Tensor:
        return self._compute_log_probabilities(inverse_temperature * values, 0.0) + self.class_biases

    def compute_dictionary_distances(self, output: ModelOutput) -> Tensor:
        return losses.compute_distances(output.intermediates["spurious"], self._get_dictionary_entries())

    def _compute_prototype_distances(self, causal: Tensor) -> Tensor:
        return losses.compute_distances(causal, F.normalize(self.prototypes))

    def _get_dictionary_entries(self) -> Tensor:
        return F.normalize(self.prototypes if self.settings.shared_prototypes else self.dictionary)

    def _compute_log_probabilities(self, values: Tensor, logit_offsets: Tensor | float) -> Tensor:
        class_mask = F.one_hot(self.prototype_classes, len(self.label_space.classes)).T.bool()
        logits = losses.compute_class_logits(values, class_mask) + logit_offsets
        if not self.settings.backdoor:
            return logits.log_softmax(1)
        return losses.apply_backdoor_adjustment(logits, self.context(self._get_dictionary_entries()))

    # Training.

    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        """Return the terms of Eq. 8. In training mode, first update the critic, as the paper's alternation does."""
        settings = self.settings
        causal, spurious = self._get_critic_inputs(output)
        if self.training:
            self.critic.fit(causal, spurious, settings.critic_steps)
        prototype_distances = self._compute_prototype_distances(output.intermediates["causal"])
        same_class_mask = targets.labels[:, None] == self.prototype_classes
        return {
            "diagnosis": F.nll_loss(self._compute_log_probabilities(output.values, logit_offsets), targets.labels),
            "cluster": settings.lambda1 * losses.cluster_loss(self.compute_dictionary_distances(output)),
            "prototype": settings.lambda2 * losses.prototype_loss(prototype_distances, same_class_mask),
            "information": settings.beta * self.critic.estimate_mutual_information(causal, spurious),
        }

    def on_epoch_end(self, encode_dataset: EncodeDatasetFn) -> None:
        output, targets = encode_dataset()
        self.project_prototypes(output.intermediates["causal"], targets.labels)

    @torch.no_grad()
    def project_prototypes(self, latents: Tensor, labels: Tensor) -> None:
        """Eq. 5: replace each prototype with a distinct one of the training images' causal `latents` of its class."""
        for class_index in range(len(self.label_space.classes)):
            prototype_indices = (self.prototype_classes == class_index).nonzero()[:, 0]
            image_indices = (labels == class_index).nonzero()[:, 0]
            costs = losses.compute_distances(F.normalize(self.prototypes[prototype_indices]), latents[image_indices])
            _, assignment = scipy.optimize.linear_sum_assignment(costs.cpu().numpy())
            self.source_indices[prototype_indices] = image_indices[assignment]
        self.prototypes.copy_(latents[self.source_indices])

    def compute_diagnostics(self, output: ModelOutput, targets: Targets) -> dict[str, float]:
        """Return the metrics of the paper's Table 2."""
        nearest = output.values.argmin(1)
        assigned_counts = torch.bincount(nearest)
        is_same_class = self.prototype_classes[nearest] == targets.labels
        same_class_counts = torch.bincount(nearest[is_same_class], minlength=len(assigned_counts))
        entry_usage = torch.bincount(self.compute_dictionary_distances(output).argmin(1)) / len(nearest)
        return {
            "nmi": self.critic.estimate_mutual_information(*self._get_critic_inputs(output)).item(),
            "purity": (same_class_counts / assigned_counts).nanmean().item(),
            "div": torch.special.entr(entry_usage).sum().item(),
        }

    def no_weight_decay(self) -> set[str]:
        return {"prototypes", "dictionary"}

    def get_inner_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.critic.optimizer]

    def _get_critic_inputs(self, output: ModelOutput) -> tuple[Tensor, Tensor]:
        """Return the causal and spurious latents, scaled to about unit variance in each dimension."""
        scale = math.sqrt(self.settings.latent_size)
        return scale * output.intermediates["causal"], scale * output.intermediates["spurious"]

    # Evidence and calibration.

    def compute_contributions(self, values: Tensor, class_indices: Tensor) -> Tensor:
        return (-values).softmax(1)

    def select_top_evidence(self, values: Tensor, contributions: Tensor) -> Tensor:
        """Select the nearest prototypes, and the nearest one of the predicted class."""
        is_other_class = self.prototype_classes != self.compute_probabilities(values).argmax(1, keepdim=True)
        nearest_in_class = compute_topk_mask(contributions.masked_fill(is_other_class, -1), 1)
        return compute_topk_mask(contributions, TOP_PROTOTYPE_COUNT) | nearest_in_class

    def get_heatmap_weights(self, contributions: Tensor, class_indices: Tensor) -> Tensor:
        return contributions * (self.prototype_classes == class_indices[:, None])

    def build_explanation_formatter(self) -> ExplanationFormatter:
        prototype_classes = self.prototype_classes.tolist()
        return lambda class_index, _, contributions: format_explanation(
            self.label_space.titles, self.prototype_ids, prototype_classes, class_index, contributions
        )

    def scale_logits(self, inverse_temperature: float) -> None:
        self.inverse_temperature *= inverse_temperature

    def add_class_bias(self, biases: Tensor) -> None:
        self.class_biases += biases

    # Export and editing.

    def get_prototype_source_indices(self) -> list[int]:
        return self.source_indices.tolist()

    def set_prototype_ids(self, prototype_ids: Sequence[str]) -> None:
        self.prototype_ids = list(prototype_ids)
        classes = [self.label_space.classes[index] for index in self.prototype_classes.tolist()]
        self.evidence_names = [f"{name}: {image_id}" for name, image_id in zip(classes, prototype_ids, strict=True)]

    @torch.no_grad()
    def set_prototype_embeddings(self, output: ModelOutput) -> None:
        self.prototypes.copy_(output.intermediates["causal"])

    def load_exported_state(self, state: Tensors, prototype_ids: Sequence[str]) -> None:
        self._select_prototypes(list(range(len(prototype_ids))))
        self.load_state_dict(state)
        self.set_prototype_ids(prototype_ids)

    def remove_prototypes(self, names: Iterable[str]) -> list[int]:
        index_by_name = {name: index for index, name in enumerate(self.prototype_ids)}
        index_by_name |= {name: index for index, name in enumerate(self.evidence_names)}
        removed_indices = set()
        for name in names:
            if name not in index_by_name:
                raise InputError(f"the model has no prototype named {name}: a valid name is {self.evidence_names[0]}")
            removed_indices.add(index_by_name[name])
        kept_indices = [index for index in range(len(self.prototype_ids)) if index not in removed_indices]
        empty_classes = set(self.prototype_classes.tolist()) - set(self.prototype_classes[kept_indices].tolist())
        if empty_classes:
            raise InputError(f"class {self.label_space.classes[min(empty_classes)]} would be left with no prototype")
        self._select_prototypes(kept_indices)
        return kept_indices

    def _select_prototypes(self, indices: list[int]) -> None:
        self.prototypes = nn.Parameter(self.prototypes[indices], self.prototypes.requires_grad)
        self.prototype_classes = self.prototype_classes[indices]
        self.source_indices = self.source_indices[indices]
        self.set_prototype_ids([self.prototype_ids[index] for index in indices])
