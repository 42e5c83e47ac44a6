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
from ssl_models.weights.early_checkpoints import EARLY_START, read_early_checkpoint
from ssl_models.weights.inert import INERT, Recorded

_ZIP_START = b"PK\x03\x04"
_NESTING_KEYS = ("model", "state_dict", "teacher")
"""The keys under which checkpoints hold their tensors, from the outermost in."""


class Pickled(NamedTuple):
    """The content of another program's checkpoint."""

    tensors: dict[str, Tensor]
    arguments: dict[str, str]
    """The texts among the command-line arguments that its program stored beside them."""


def read_pickled(file: Path) -> Pickled:
    """Read a checkpoint of torch, or a pickle of named NumPy arrays."""
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    if start[8:10] == b'{"':  # A safetensors file starts with the length of its header, and then that JSON.
        raise UserError(f"{file} is a safetensors file, which needs no import. Give it as --weights.")
    if not start.startswith((_ZIP_START, EARLY_START)):
        return Pickled(read_numpy_pickle(file), {})
    checkpoint = _load_torch_checkpoint(file, is_zip=start.startswith(_ZIP_START))
    if not isinstance(checkpoint, Mapping):
        return Pickled({}, {})
    return Pickled(_named_tensors(checkpoint), _text_arguments(checkpoint))


def read_pickled_tensors(file: Path) -> dict[str, Tensor]:
    """Return only the tensors that `read_pickled` finds."""
    return read_pickled(file).tensors


def read_numpy_pickle(file: Path, key: str | None = None) -> dict[str, Tensor]:
    """Return the named arrays at the top of a pickle, or under `key`, as tensors."""
    try:
        with file.open("rb") as stream:
            stored = _NumpyUnpickler(stream, encoding="latin-1").load()
        arrays = stored if key is None else stored[key]
        return {name: _rebuild_array(array) for name, array in arrays.items() if isinstance(name, str)}
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is no PyTorch checkpoint, and no whole pickle of named NumPy arrays ({error}), "
            "and nothing in it was run. Copy it again, or give a safetensors file."
        ) from None


def _load_torch_checkpoint(file: Path, is_zip: bool) -> Any:
    stand_ins: list[Any] = [(Recorded, name) for name in INERT]
    try:
        if not is_zip:
            return read_early_checkpoint(file)
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        refused_name = re.search(r"GLOBAL (\S+)", str(error))
        if refused_name:
            raise UserError(
                f"{file} asks for {refused_name[1]}, which is not on the list of harmless things, so nothing in it "
                "was run. If you trust the file, save its tensors alone with the program that wrote it."
            ) from None
        raise UserError(
            f"{file} is not a whole PyTorch checkpoint of tensors, and nothing in it was run. Copy it again."
        ) from None


def _named_tensors(checkpoint: Mapping[Any, Any]) -> dict[str, Tensor]:
    for key in _NESTING_KEYS:
        if isinstance(checkpoint.get(key), Mapping):
            checkpoint = checkpoint[key]
    return {name: value for name, value in checkpoint.items() if isinstance(name, str) and isinstance(value, Tensor)}


def _text_arguments(checkpoint: Mapping[Any, Any]) -> dict[str, str]:
    """Return the texts of the first `argparse.Namespace` at the top of a checkpoint."""
    for entry in checkpoint.values():
        if isinstance(entry, Recorded) and isinstance(entry.state, dict):
            return {name: value for name, value in entry.state.items() if isinstance(value, str)}
    return {}


def _bytes_of(text: str, _encoding: str = "latin-1") -> bytes:
    """Return the bytes that a text stands for. Python 2's strings arrive as text, and protocol 2 stores bytes so."""
    return text.encode("latin-1")


def _copy_of(content: bytes) -> bytes:
    """Stand in for `bytearray`, which given a number would allocate that much."""
    return bytes(memoryview(content))


_HARMLESS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _bytes_of,
    ("builtins", "bytearray"): _copy_of,
}


class _NumpyUnpickler(pickle.Unpickler):
    """Reads NumPy's arrays as `Recorded` objects, and refuses every other name that is not `_HARMLESS`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return Recorded
        if (module, name) in _HARMLESS:
            return _HARMLESS[module, name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _rebuild_array(array: Recorded) -> Tensor:
    """Return the values of a recorded array, from any of the three ways in which one is pickled."""
    if array.state is None and len(array.arguments) == 3:  # As our export to Detectron2 has it.
        shape, type_code, content = array.arguments
        return torch.from_numpy(np.frombuffer(content, np.dtype(type_code)).reshape(shape).copy())
    if array.state is None:  # Protocol 5.
        content, recorded_dtype, shape, order = array.arguments
    else:
        _, shape, recorded_dtype, is_column_major, content = array.state
        order = "F" if is_column_major else "C"
    if isinstance(content, str):
        content = _bytes_of(content)
    byte_order = recorded_dtype.state[1]
    dtype = np.dtype(recorded_dtype.arguments[0]).newbyteorder(byte_order)
    values = np.frombuffer(content, dtype).reshape(shape, order=order)
    return torch.from_numpy(values.astype(dtype.newbyteorder("="), order="C"))
