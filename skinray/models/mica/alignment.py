"""Stage 1: aligns images with the texts of their concepts at the image, token and concept levels."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skinray.config import MicaSettings
from skinray.devices import Tensors
from skinray.models.backbone import Activations, Backbone
from skinray.models.base import EncodeDatasetFn, PretrainingObjective
from skinray.models.mica import losses
from skinray.models.state_dict import register_stored_names
from skinray.models.types import ModelOutput, Targets

NO_CONCEPT_TEXT = "no finding"
"""The text of an image that shows none of the concepts."""

SVM_C = 0.1


class Alignment(PretrainingObjective):
    """An image's text consists of the tokens of its concepts.

    `token_embeddings` has a tensor [tokens, width] for each concept, and a last one for `NO_CONCEPT_TEXT`. After
    training, `copy_attention_weights` receives the region projection and each concept's attention query.
    """

    stage_name = "alignment"

    tokens: Tensor  # [T, width]
    token_mask: Tensor  # [concepts + 1, T]: the tokens of each text
    cavs: Tensor  # [concepts, latent size]: concept activation vectors
    cav_biases: Tensor

    def __init__(
        self,
        settings: MicaSettings,
        backbone: Backbone,
        token_embeddings: list[Tensor],
        copy_attention_weights: Callable[[nn.Linear, Tensor], None],
    ) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = backbone
        self._copy_attention_weights = copy_attention_weights
        tokens = torch.cat(token_embeddings)
        concept_count = len(token_embeddings) - 1
        token_mask = torch.block_diag(*(torch.ones(len(text)) for text in token_embeddings))  # type: ignore[no-untyped-call]
        # A language model's embeddings have one large common component, which carries no information about a concept.
        self.register_buffer("tokens", F.layer_norm(tokens - tokens.mean(0), tokens.shape[1:]))
        self.register_buffer("token_mask", token_mask)
        self.register_buffer("cavs", torch.zeros(concept_count, settings.latent_size))
        self.register_buffer("cav_biases", torch.zeros(concept_count))
        self.image_projection = nn.Linear(backbone.feature_dim, settings.latent_size)
        self.region_projection = nn.Linear(backbone.feature_dim, settings.latent_size)
        self.text_projection = nn.Linear(tokens.shape[1], settings.latent_size)
        self.token_projection = nn.Linear(tokens.shape[1], settings.latent_size)
        register_stored_names(self, "alignment")

    def forward(self, activations: Activations) -> ModelOutput:
        """Query every image with the tokens of all concepts, so that no output depends on its labels."""
        features = self.backbone(activations, spatial=True)
        regions = self.region_projection(features)
        tokens = self.token_projection(self.tokens)
        token_features = losses.compute_attention(regions, tokens, self.settings.tau2) @ regions
        concept_features = self._get_concept_pooling_weights() @ token_features
        intermediates = {
            "image_embeddings": F.normalize(self.image_projection(features.mean(1))),
            "token_similarities": F.cosine_similarity(token_features, tokens, dim=2),
            "concept_features": concept_features,
        }
        # Eq. 6, as the signed distance to each CAV's decision boundary.
        concept_logits = (concept_features * self.cavs).sum(2) + self.cav_biases
        return ModelOutput(concept_logits.sigmoid(), concept_logits, intermediates)

    def compute_losses(self, output: ModelOutput, targets: Targets, logit_offsets: Tensor) -> Tensors:
        """Return the terms of Eq. 8."""
        assert output.concept_logits is not None
        settings = self.settings
        is_present = targets.concepts == 1
        text_mask = torch.cat([is_present, ~is_present.any(1, keepdim=True)], dim=1)
        image_token_mask = text_mask.float() @ self.token_mask
        if settings.equal_texts_match:
            positive_mask = (text_mask[:, None] == text_mask).all(2)
        else:
            positive_mask = torch.eye(len(text_mask), dtype=torch.bool, device=text_mask.device)
        # With no concept present and some unknown, NO_CONCEPT_TEXT could be false.
        has_text = is_present.any(1) | ~targets.concepts.isnan().any(1)
        positive_mask &= has_text[:, None] & has_text

        text_embeddings = F.normalize(self.text_projection(F.normalize(image_token_mask, p=1) @ self.tokens))
        token_scores = losses.compute_token_matching(
            output.intermediates["token_similarities"], image_token_mask.bool(), settings.tau3
        )
        image_scores = output.intermediates["image_embeddings"] @ text_embeddings.T
        return {
            "image": settings.lambda1 * losses.contrastive_loss(image_scores, positive_mask, settings.tau1),
            "token": settings.lambda2 * losses.contrastive_loss(token_scores, positive_mask, settings.tau2),
            "concept": settings.lambda3 * losses.concept_loss(output.concept_logits, targets.concepts),
        }

    def on_epoch_end(self, encode_dataset: EncodeDatasetFn) -> None:
        output, targets = encode_dataset()
        self.fit_cavs(output.intermediates["concept_features"], targets.concepts)

    def fit_cavs(self, concept_features: Tensor, concept_labels: Tensor) -> None:
        """Fit each concept's CAV to `concept_features` [images, concepts, latent size], where its label is known."""
        from sklearn.svm import LinearSVC  # slow to import, and scoring does not need it

        features = concept_features.cpu().numpy()
        for index, labels in enumerate(concept_labels.cpu().numpy().T):
            is_known = ~np.isnan(labels)
            svm = LinearSVC(C=SVM_C, class_weight="balanced", dual=False, tol=1e-2)
            svm.fit(features[is_known, index], labels[is_known])
            norm = np.linalg.norm(svm.coef_) + 1e-12
            self.cavs[index] = torch.from_numpy(svm.coef_[0] / norm)
            self.cav_biases[index] = float(svm.intercept_[0] / norm)

    @torch.no_grad()
    def on_fit_end(self) -> None:
        concept_queries = self._get_concept_pooling_weights() @ F.normalize(self.token_projection(self.tokens))
        self._copy_attention_weights(self.region_projection, concept_queries)

    def _get_concept_pooling_weights(self) -> Tensor:
        """Return the matrix [concepts, T] that averages the tokens of each concept."""
        return F.normalize(self.token_mask[:-1], p=1)
