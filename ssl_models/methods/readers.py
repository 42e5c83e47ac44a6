"""Collects the readers of every method's published checkpoints."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from ssl_models import methods
from ssl_models.weights.importing import Reader


def readers() -> list[Reader]:
    """Return the `READERS` of each method whose folder has an importing.py."""
    all_readers: list[Reader] = []
    for method in pkgutil.iter_modules(methods.__path__):
        module_name = f"{methods.__name__}.{method.name}.importing"
        if method.ispkg and find_spec(module_name):
            all_readers += import_module(module_name).READERS
    return all_readers
