"""Training: the `Trainer`, its data pipeline, and the Ray Train job that runs it.

Names are imported on first use, so `read_history` loads no torch and `Trainer` loads no Ray.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
