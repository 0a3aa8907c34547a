"""`skinray evaluate` and `skinray audit`: measuring a model on images that it has not seen."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
