"""The readers of every method's published checkpoints."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from ssl_models import methods
from ssl_models.weights.importing import Reader


def readers() -> list[Reader]:
    """Each method's folder may have an importing.py with READERS."""
    folders = (found.name for found in pkgutil.iter_modules(methods.__path__) if found.ispkg)
    names = [f"{methods.__name__}.{folder}.importing" for folder in folders]
    return [reader for name in names if find_spec(name) for reader in import_module(name).READERS]
