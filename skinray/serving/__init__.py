"""`skinray serve`: the Ray Serve deployment and its HTTP interface. `auth` and `protocol` import no Ray or torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
