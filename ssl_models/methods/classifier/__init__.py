"""A classifier from labelled images: a head on frozen features, fine-tuning, calibration, and predictions.

The names in `__init__.pyi` are public, and are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
