"""MICA: diagnosis through clinical concepts. Equation numbers are the paper's."""

from skinray.models.mica.model import Mica

__all__ = ["Mica"]
