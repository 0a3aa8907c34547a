"""CausalProto: diagnosis by similarity to real training images. Equation numbers are the paper's."""

from skinray.models.causalproto.model import CausalProto

__all__ = ["CausalProto"]
