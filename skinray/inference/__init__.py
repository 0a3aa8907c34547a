"""The forward path from images to results, for scoring, serving, evaluation, audits and export alike."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
