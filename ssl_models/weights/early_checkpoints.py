"""Checkpoints in the format that torch wrote before 1.6, which its newer releases load only by running the file's code.

Such a file has five pickles: a magic number, a version, facts about the machine, the content, and the keys of the
storages. Each storage follows, as a count of eight bytes and then its values, little-endian.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ssl_models.weights.inert import INERT, Recorded

EARLY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)

_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_ALSO_INERT = ("torch.Size", "torch.device", "collections.Counter", "__builtin__.set", "_codecs.encode")
_COUNT_BYTES = 8


class _RecordedTensor(Recorded):
    """Its arguments begin with the key of its storage, its offset there, its shape and its strides."""


class _RecordedParameter(Recorded):
    """Its first argument is its tensor."""


_STAND_INS: dict[str, Any] = {
    **dict.fromkeys((*INERT, *_ALSO_INERT), Recorded),
    **_STORAGE_TYPES,
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _RecordedTensor,
    "torch._utils._rebuild_tensor_v2": _RecordedTensor,
    "torch._utils._rebuild_parameter": _RecordedParameter,
}


class _Unpickler(pickle.Unpickler):
    """Refuses every name without a stand-in, and notes the type of each storage."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin-1")
        self.storage_types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        whole_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if whole_name not in _STAND_INS:
            raise pickle.UnpicklingError(f"GLOBAL {whole_name}")  # torch words its own refusal so.
        return _STAND_INS[whole_name]

    def persistent_load(self, identifier: Any) -> str:
        _, dtype, key, _, _, view = identifier
        if view is not None:
            raise pickle.UnpicklingError("a view of a storage, which only torch before 0.4 wrote")
        self.storage_types[key] = dtype
        return key


def read_early_checkpoint(file: Path) -> Any:
    """Return a checkpoint's content, with tensors in its nested dictionaries. A damaged file may raise any error."""
    with file.open("rb") as stream:
        for _ in range(3):
            _Unpickler(stream).load()
        unpickler = _Unpickler(stream)
        content = unpickler.load()
        storages = {}
        for key in _Unpickler(stream).load():
            storages[key] = _read_storage(stream, unpickler.storage_types[key], most_bytes=file.stat().st_size)
    return _with_tensors(content, storages, visited=set())


def _read_storage(stream: BinaryIO, dtype: torch.dtype, most_bytes: int) -> Tensor:
    count = stream.read(_COUNT_BYTES)
    size = int.from_bytes(count, "little") * dtype.itemsize
    content = bytearray(stream.read(min(size, most_bytes)))
    if len(count) < _COUNT_BYTES or len(content) < size:
        raise EOFError("it is cut short")
    return torch.frombuffer(content, dtype=dtype) if size else torch.zeros(0, dtype=dtype)


def _with_tensors(value: Any, storages: dict[str, Tensor], visited: set[int]) -> Any:
    """Return a recorded tensor as a real one, or a dictionary in which that has been done in place."""
    if isinstance(value, _RecordedParameter):
        value = value.arguments[0]
    if isinstance(value, _RecordedTensor):
        key, offset, shape, strides = value.arguments[:4]
        return storages[key].as_strided(shape, strides, offset)
    if isinstance(value, dict) and id(value) not in visited:
        visited.add(id(value))
        for name, item in list(value.items()):
            value[name] = _with_tensors(item, storages, visited)
    return value
