"""Read image files and decode them to upright sRGB pixels, identically for training and scoring."""

import lazy_loader

# Lazy, so that a decoder process does not import the storage layer.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
