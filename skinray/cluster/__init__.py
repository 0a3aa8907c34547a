"""Connecting to Ray, sizing workers and exporting metrics. Importing the package does not import Ray."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
