"""Estimates with intervals, cell by cell over a grid. No run is dropped silently."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
