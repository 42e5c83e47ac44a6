"""The tensors in another program's pickled checkpoint, read without running any of it."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.weights.numpy_pickle import Recorded, read_numpy_pickle

_TORCH_STARTS = (b"PK\x03\x04", pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2))
INERT = (
    "argparse.Namespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
)
"""What programs store beside their tensors, as settings and rates. Each is read as an object that does nothing."""


def read_pickled_tensors(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    if start[8:10] == b'{"':
        raise UserError(f"{file} is a safetensors file, which needs no import. Give it as --weights.")
    if not start.startswith(_TORCH_STARTS):
        return read_numpy_pickle(file)
    stored = _load(file)
    for key in ("model", "state_dict"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    entries = stored.items() if isinstance(stored, Mapping) else ()
    return {str(name): value for name, value in entries if isinstance(value, Tensor)}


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
