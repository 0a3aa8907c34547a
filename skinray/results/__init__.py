"""The RESULTS format: its rows, the current state of each archive, and run summaries. It imports no torch or Ray."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
