"""`skinray score`: bringing RESULTS up to date with an archive. A run with nothing new imports no torch or Ray."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
