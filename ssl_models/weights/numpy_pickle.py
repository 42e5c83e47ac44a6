"""A pickled mapping of names to NumPy arrays, as VGGFace2's weights are, read without running any of it."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_models.errors import UserError


class Recorded:
    """Stands in for a class that a pickle names. Even NumPy's can be made to treat a file's bytes as pointers."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _bytes_of(text: str, _encoding: str = "latin-1") -> bytes:
    """Python 2's strings arrive as text, and protocol 2 stores bytes as text."""
    return text.encode("latin-1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return Recorded
        if allowed := {("collections", "OrderedDict"): OrderedDict, ("_codecs", "encode"): _bytes_of}.get(
            (module, name)
        ):
            return allowed
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_numpy_pickle(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as stream:
            return {str(name): _tensor(x) for name, x in _Unpickler(stream, encoding="latin-1").load().items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is no PyTorch checkpoint, and no whole pickle of named NumPy arrays ({error}), "
            "and nothing in it was run. Copy it again, or give a safetensors file."
        ) from None


def _tensor(array: Recorded) -> Tensor:
    if array.state is None:  # Protocol 5.
        content, kind, shape, order = array.arguments
    else:
        _, shape, kind, by_columns, content = array.state
        order = "F" if by_columns else "C"
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    values = np.frombuffer(_bytes_of(content) if isinstance(content, str) else content, dtype)
    return torch.from_numpy(values.reshape(shape, order=order).astype(dtype.newbyteorder("="), order="C"))
