"""The read side of a DATASET: shards, class names, duplicate detection and synthetic lesions."""

import lazy_loader

# Lazy, so that interpreting class names imports neither pyarrow nor scipy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
