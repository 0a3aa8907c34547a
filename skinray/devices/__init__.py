"""Compute devices, execution modes, the memory allocator and CUDA graphs. Only `allocator` is free of torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
