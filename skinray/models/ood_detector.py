"""Out-of-distribution detection: finds images unlike the training images, for which a diagnosis is meaningless."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skinray.models.state_dict import register_stored_names

MAX_COMPONENT_COUNT = 128
THRESHOLD_QUANTILE = 0.98
# Another clinic's photographs score a little higher than validation images do, and must still get a diagnosis.
MIN_THRESHOLD_TO_MEDIAN_RATIO = 1.8
# A frame is blank if the mean colours of a grid's cells span less than this many of the 255 levels.
BLANK_GRID_SIZE = 14
BLANK_PIXEL_RANGE = 6


class OodDetector(nn.Module):
    """The OOD score is the norm of the residual after projection onto the training features' principal components.

    Only the last `feature_dim` channels are used, since early stages mostly describe the camera.
    """

    feature_mean: Tensor
    principal_components: Tensor
    threshold: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.feature_dim = feature_dim
        self.register_buffer("feature_mean", torch.zeros(feature_dim))
        self.register_buffer("principal_components", torch.zeros(MAX_COMPONENT_COUNT, feature_dim))
        self.register_buffer("threshold", torch.tensor(math.inf))
        register_stored_names(self, "ood_detector")

    def fit(self, pooled_features: Tensor) -> None:
        """Fit the principal components to the standardized `pooled_features` [images, F] of training images."""
        features = pooled_features[:, -self.feature_dim :]
        self.feature_mean.copy_(features.mean(0))
        component_count = min(MAX_COMPONENT_COUNT, min(features.shape) // 4)
        # In float64, so that the result, and with it the model id, does not depend on the thread count.
        decomposition = torch.linalg.svd((features - self.feature_mean).double(), full_matrices=False)
        self.principal_components[:component_count] = decomposition.Vh[:component_count]

    def fit_threshold(self, ood_scores: Tensor) -> None:
        """Set the threshold from the `ood_scores` of validation images. Until then it is infinite."""
        finite_scores = ood_scores[ood_scores.isfinite()]
        if len(finite_scores):
            lower_bound = MIN_THRESHOLD_TO_MEDIAN_RATIO * finite_scores.median()
            self.threshold.copy_(torch.maximum(finite_scores.quantile(THRESHOLD_QUANTILE), lower_bound))

    def forward(self, pixels: Tensor, pooled_features: Tensor) -> Tensor:
        """Return the OOD scores [B]. A blank frame scores infinity: its features are too small to leave a residual."""
        features = pooled_features[:, -self.feature_dim :] - self.feature_mean
        residuals = features - features @ self.principal_components.T @ self.principal_components
        ood_scores: Tensor = residuals.norm(dim=1)
        cells = F.adaptive_avg_pool2d(pixels[:, ::2, ::2].permute(0, 3, 1, 2).float(), BLANK_GRID_SIZE).flatten(2)
        is_blank = (cells.amax(2) - cells.amin(2)).amax(1) < BLANK_PIXEL_RANGE
        return ood_scores.masked_fill(is_blank, math.inf)

    def get_abstention_reasons(self, ood_scores: Tensor) -> list[str | None]:
        """Return the reason to abstain for each of `ood_scores` that exceeds the threshold, and None for the others."""
        threshold = self.threshold.item()

        def format_reason(score: float) -> str:
            if math.isinf(score):
                return "the frame is blank"
            return f"the image is unlike the model's training images ({score / threshold:.2f} times the threshold)"

        return [format_reason(score) if score > threshold else None for score in ood_scores.tolist()]
