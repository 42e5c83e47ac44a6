"""The objects that a call from Python gives in place of names, such as a module or a data set.

Settings are text, so that they can be stored and compared. For the length of the call, each object has a name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from ssl_models.core.errors import UserError

MODULE_PREFIX = "module:"
DATASET_PREFIX = "dataset:"

_objects: dict[str, Any] = {}


@contextmanager
def lending(value: Any, name: str) -> Iterator[str]:
    """Give `value` a name within the block: `name`, with a number after it if another object has that."""
    numbered_names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    free_name = next(candidate for candidate in numbered_names if candidate not in _objects)
    _objects[free_name] = value
    try:
        yield free_name
    finally:
        del _objects[free_name]


def borrow(name: str) -> Any:
    """Return the object that has this name."""
    if name in _objects:
        return _objects[name]
    if name.startswith(DATASET_PREFIX):
        raise UserError(f"{name} stands for a data set that a Python program gave. Give it again in the same way.")
    raise UserError(
        f"{name} stands for a module of your own, which only your program can build. Build it, call "
        'module.load_state_dict(safetensors.torch.load_file("RUN/backbone/model.safetensors")), and give that '
        "module to ssl_models.train, embed or evaluate."
    )
