"""The image encoder: a timm network, split into frozen and trainable stages."""

from skinray.models.backbone.model import Activations, Backbone, is_spatial

__all__ = ["Activations", "Backbone", "is_spatial"]
