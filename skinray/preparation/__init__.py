"""`skinray prepare`: reads a labelled source, splits it without leakage, and writes a DATASET."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
