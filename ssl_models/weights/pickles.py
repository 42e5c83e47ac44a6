"""The tensors in another program's pickle, torch's or NumPy's, read without running any of it."""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.errors import UserError

_TORCH_STARTS = (b"PK\x03\x04", pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2))
INERT = (
    "argparse.Namespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
)
"""What programs store beside their tensors, such as their settings. Each is read as an object that does nothing."""


class Pickled(NamedTuple):
    tensors: dict[str, Tensor]
    arguments: dict[str, str]
    """The texts among the command-line arguments that its program stored beside them."""


def read_pickled_tensors(file: Path) -> dict[str, Tensor]:
    return read_pickled(file).tensors


def read_pickled(file: Path) -> Pickled:
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    if start[8:10] == b'{"':
        raise UserError(f"{file} is a safetensors file, which needs no import. Give it as --weights.")
    if not start.startswith(_TORCH_STARTS):
        return Pickled(read_numpy_pickle(file), {})
    stored = _load(file)
    arguments = _arguments(stored)
    for key in ("model", "state_dict", "teacher"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    entries = stored.items() if isinstance(stored, Mapping) else ()
    tensors = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, Tensor)}
    return Pickled(tensors, arguments)


def _arguments(stored: Any) -> dict[str, str]:
    """Return the texts of the first `argparse.Namespace` at the top of a checkpoint."""
    for entry in stored.values() if isinstance(stored, Mapping) else ():
        if isinstance(entry, Recorded) and isinstance(entry.state, dict):
            return {name: value for name, value in entry.state.items() if isinstance(value, str)}
    return {}


def _load(file: Path) -> Any:
    try:
        with (
            torch.serialization.safe_globals([(Recorded, name) for name in INERT]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        if wanted := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{file} asks for {wanted[1]}, which is not on the list of harmless things, so nothing in it was run. "
                "If you trust the file, save its tensors alone with the program that wrote it."
            ) from None
        raise UserError(
            f"{file} is not a whole PyTorch checkpoint of tensors, and nothing in it was run. Copy it again."
        ) from None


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


def _copy_of(content: bytes) -> bytes:
    """Stands in for `bytearray`, which given a number would allocate that much."""
    return bytes(memoryview(content))


_HARMLESS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _bytes_of,
    ("builtins", "bytearray"): _copy_of,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return Recorded
        if allowed := _HARMLESS.get((module, name)):
            return allowed
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_numpy_pickle(file: Path, key: str | None = None) -> dict[str, Tensor]:
    """The arrays at its top, or under `key`."""
    try:
        with file.open("rb") as stream:
            stored = _Unpickler(stream, encoding="latin-1").load()
        return {
            name: _tensor(x) for name, x in (stored if key is None else stored[key]).items() if isinstance(name, str)
        }
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is no PyTorch checkpoint, and no whole pickle of named NumPy arrays ({error}), "
            "and nothing in it was run. Copy it again, or give a safetensors file."
        ) from None


def _tensor(array: Recorded) -> Tensor:
    if array.state is None and len(array.arguments) == 3:  # As our export to Detectron2 has it.
        shape, code, content = array.arguments
        return torch.from_numpy(np.frombuffer(content, np.dtype(code)).reshape(shape).copy())
    if array.state is None:  # Protocol 5.
        content, kind, shape, order = array.arguments
    else:
        _, shape, kind, by_columns, content = array.state
        order = "F" if by_columns else "C"
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    values = np.frombuffer(_bytes_of(content) if isinstance(content, str) else content, dtype)
    return torch.from_numpy(values.reshape(shape, order=order).astype(dtype.newbyteorder("="), order="C"))
