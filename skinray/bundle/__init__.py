"""The stored model (MODEL): its manifest, weights and other files. Reading a manifest does not import torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
