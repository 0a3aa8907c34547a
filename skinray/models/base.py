"""The interface between a model and the code that trains, exports, edits and scores it.

Shapes: B images, C classes, E evidence items, R regions, F feature channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from skinray.devices import ExecutionMode, Tensors
from skinray.errors import InputError
from skinray.models.backbone import Activations, Backbone
from skinray.models.types import HeatmapOutput, LabelSpace, ModelOutput, Targets

EncodeDatasetFn = Callable[[], tuple[ModelOutput, Targets]]
"""Returns the outputs and targets of all training images, unaugmented and in the dataset's order."""

ExplanationFormatter = Callable[[int, list[float], list[float]], str]
"""Returns the explanation of one image from its predicted class index, evidence values and contributions."""


class Objective(nn.Module, ABC):
    """A module that the training loop can fit: a `Model`, or the stage that pretrains its encoder.

    `forward` treats each image independently, so a batch can be sharded across workers. The other methods receive the
    gathered outputs of all workers, so no loss depends on the number of workers.
    """

    backbone: Backbone

    @abstractmethod
    def forward(self, activations: Activations) -> ModelOutput:
        """Return the output for the `activations` of the backbone's frozen stages."""

    @abstractmethod
    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        """Return the weighted loss terms by name. `logit_offsets`, [C] or [B, C], is added to the class logits."""

    def on_epoch_end(self, encode_dataset: EncodeDatasetFn) -> None:
        """Update the state that has no gradient. It is also called once before the first epoch."""

    def get_class_probabilities(self, output: ModelOutput) -> Tensor | None:
        """Return the class probabilities [B, C] of `output`, or None if this objective predicts no class."""
        return None

    def compute_diagnostics(self, output: ModelOutput, targets: Targets) -> dict[str, float]:
        """Return the metrics that are specific to this objective."""
        return {}

    def no_weight_decay(self) -> set[str]:
        """Return the names of the matrices that are optimized like biases: at the bias learning rate, with no decay."""
        return set()

    def get_inner_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers that `compute_losses` steps itself, so that checkpoints include their state."""
        return []


class PretrainingObjective(Objective):
    """A model's own stage 1, which trains the encoder without class labels."""

    stage_name: ClassVar[str]

    @abstractmethod
    def on_fit_end(self) -> None:
        """Copy what the model needs of this stage, besides the backbone that they share, into the model."""


class Model(Objective):
    """A classifier whose class probabilities are a function of its evidence values alone."""

    kind: ClassVar[str]
    """The recipe's `model.kind`."""
    auxiliary_prefixes: ClassVar[tuple[str, ...]] = ()
    """State dict keys that no prediction depends on. The model id excludes them."""
    encoder_prefixes: ClassVar[tuple[str, ...]] = ("backbone.",)
    """State dict keys that stage 1 trains."""
    has_own_pretraining: ClassVar[bool] = False
    """Whether stage 1 comes from `build_pretraining_objective`. Otherwise it fine-tunes under a linear classifier."""
    stage2_only_settings: ClassVar[tuple[str, ...]] = ()
    """The `model` settings that do not affect the model's own pretraining, whose cache key omits them."""
    trains_on_regions: ClassVar[bool] = False
    """Whether training needs the features of each region, and not only their mean."""
    labelled_fraction: float = 1.0
    """The fraction of each class's training labels that the model may learn from."""
    has_concept_bottleneck: bool = False
    """Whether the evidence values are exactly the concept probabilities."""
    has_dictionary: ClassVar[bool] = False
    """Whether `compute_dictionary_distances` is implemented."""

    def __init__(self, label_space: LabelSpace, evidence_names: list[str]) -> None:
        super().__init__()
        self.label_space = label_space
        self.evidence_names = evidence_names
        self.prototype_ids: list[str] = []  # the id of each prototype's training image

    # The forward pass.

    def forward(self, activations: Activations) -> ModelOutput:
        pooled_features = self.backbone(activations, spatial=False)[:, 0]
        return self.forward_auxiliary(self.forward_head(pooled_features), activations, pooled_features)

    def forward_with_heatmaps(self, pixels: Tensor, auxiliary: bool = False) -> HeatmapOutput:
        """Run inference on uint8 `pixels` [B, height, width, 3], with test-time augmentation.

        `auxiliary` also runs the branches that only `compute_diagnostics` and `compute_dictionary_distances` need.
        """
        activations = self.backbone.forward_with_tta(pixels, spatial=True)
        regions = self.backbone(activations, spatial=True)
        pooled_features = regions.mean(1)
        output = self.forward_head(pooled_features)
        if auxiliary:
            output = self.forward_auxiliary(output, activations, pooled_features)
        grid_shape = (self.backbone.grid_size, self.backbone.grid_size)
        heatmaps = torch.unflatten(self.compute_heatmaps(regions, pooled_features), 2, grid_shape)
        return HeatmapOutput(output, heatmaps, pooled_features)

    @abstractmethod
    def forward_head(self, pooled_features: Tensor) -> ModelOutput:
        """Return the output for standardized `pooled_features` [B, F]."""

    def forward_auxiliary(self, output: ModelOutput, activations: Activations, pooled_features: Tensor) -> ModelOutput:
        """Return `output` with the intermediates of the branches that no prediction depends on."""
        return output

    @abstractmethod
    def compute_heatmaps(self, regions: Tensor, pooled_features: Tensor) -> Tensor:
        """Return heatmaps [B, E, R] for the standardized features `regions` [B, R, F] and their mean."""

    @abstractmethod
    def compute_logits(self, values: Tensor, inverse_temperature: float = 1.0) -> Tensor:
        """Return the class logits [B, C] of `values`, as they would be after `scale_logits(inverse_temperature)`."""

    def compute_probabilities(self, values: Tensor) -> Tensor:
        """Return the class probabilities [B, C] of the evidence `values` [B, E]."""
        return self.compute_logits(values).softmax(1)

    def get_class_probabilities(self, output: ModelOutput) -> Tensor:
        return self.compute_probabilities(output.values)

    # Evidence.

    @abstractmethod
    def compute_contributions(self, values: Tensor, class_indices: Tensor) -> Tensor:
        """Return each item's contribution [B, E] to the classes `class_indices` [B]."""

    @abstractmethod
    def select_top_evidence(self, values: Tensor, contributions: Tensor) -> Tensor:
        """Return a mask [B, E] of the items whose heatmaps are stored by default."""

    def get_heatmap_weights(self, contributions: Tensor, class_indices: Tensor) -> Tensor:
        """Return the weight [B, E] of each item's heatmap in the saliency map of `class_indices` [B]."""
        return contributions

    @abstractmethod
    def build_explanation_formatter(self) -> ExplanationFormatter:
        """Return the formatter. It holds Python copies of the tensors it reads, so no call synchronizes with a GPU."""

    # Calibration.

    @abstractmethod
    def scale_logits(self, inverse_temperature: float) -> None:
        """Apply temperature scaling to the weights, so that the evidence still reproduces the probabilities."""

    @abstractmethod
    def add_class_bias(self, biases: Tensor) -> None:
        """Add `biases` [C] to the class logits."""

    # Backbones and state.

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def get_backbones(self) -> list[Backbone]:
        return [module for module in self.children() if isinstance(module, Backbone)]

    def set_execution_mode(self, mode: ExecutionMode) -> None:
        """Run the backbones in `mode`. The head always computes in float32."""
        for backbone in self.get_backbones():
            backbone.set_execution_mode(mode)

    def freeze_backbones(self) -> None:
        for backbone in self.get_backbones():
            backbone.freeze()

    def build_pretraining_objective(self, seed: int) -> PretrainingObjective | None:
        """Return the model's own stage 1, initialized from `seed`, or None if its settings disable that stage."""
        return None

    def load_exported_state(self, state: Tensors, prototype_ids: Sequence[str]) -> None:
        """Load a bundle's `state` strictly. An edited bundle may have fewer `prototype_ids` than its recipe gives."""
        self.load_state_dict(state)

    # Prototypes. The defaults are those of a model that has none.

    def get_prototype_source_indices(self) -> list[int]:
        """Return the row index, in the training split, of each prototype's image."""
        return []

    def set_prototype_ids(self, prototype_ids: Sequence[str]) -> None:
        """Name the prototypes, and so their evidence items, after the ids of their training images."""

    def set_prototype_embeddings(self, output: ModelOutput) -> None:
        """Replace the prototypes with the embeddings in `output`, which has one row for each prototype's image."""

    def remove_prototypes(self, names: Iterable[str]) -> list[int]:
        """Remove prototypes by evidence name or image id, and return the former indices of those that remain."""
        raise InputError(f"only CausalProto models have prototypes, and this is a {self.kind} model")

    def compute_dictionary_distances(self, output: ModelOutput) -> Tensor:
        """Return the distances [B, entries] from an `output` with auxiliary branches to the confounder dictionary."""
        raise InputError(f"only CausalProto models have a dictionary, and this is a {self.kind} model")

    # Concepts. The defaults are those of a model that has none.

    def get_concept_weights(self) -> Tensor:
        """Return the weights [C, concepts] of the concept bottleneck: the parameter itself, not a copy."""
        raise InputError(f"only MICA models have concepts, and this is a {self.kind} model")

    def get_class_biases(self) -> Tensor:
        """Return the biases [C] that the contributions of a concept model add to, to give its logits."""
        raise InputError(f"only MICA models have concepts, and this is a {self.kind} model")


def compute_topk_mask(scores: Tensor, count: int) -> Tensor:
    """Return a mask of the `count` highest `scores` in each row."""
    indices = scores.topk(min(count, scores.shape[1]), dim=1).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)
