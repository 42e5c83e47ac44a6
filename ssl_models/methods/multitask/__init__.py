"""Multi-task dense prediction: the multi-decoder, PGT and TIT.

The names in `__init__.pyi` are public, and are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
