"""Loads the stub. It must come before torch, whose calls then reach it and not the real CUDA runtime."""

import ctypes
import sys
from collections.abc import Callable

from .build import built_library

if "torch" in sys.modules:
    raise ImportError("The stub GPU must be loaded before torch. Start the script through run.py.")

LIBRARY = built_library()
_stub = ctypes.CDLL(str(LIBRARY), ctypes.RTLD_GLOBAL)
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t)
_listeners = []  # C holds no reference to them.

capability = ctypes.c_long.in_dll(_stub, "stub_capability")
multiprocessors = ctypes.c_long.in_dll(_stub, "stub_multiprocessors")
memory_bytes = ctypes.c_long.in_dll(_stub, "stub_memory_bytes")
old_driver = ctypes.c_long.in_dll(_stub, "stub_old_driver")
"""Unless this is 0, the driver is too old for the runtime. It is the driver's CUDA version, such as 12040."""
has_values = ctypes.c_long.in_dll(_stub, "stub_has_values")
"""While this is 0, nothing is written to the device, and copies from it give zeros."""
launches = ctypes.c_long.in_dll(_stub, "stub_launches")
"""Kernels, copies and fills so far."""


def listen(listener: Callable[[str, int, int], None] | None) -> None:
    """`listener(call, stream, address)` hears of each wait, event and JPEG batch, in the thread that asks for it."""
    _listeners.append(_Listener(lambda call, *rest: listener(call.decode(), *rest)) if listener else _Listener())
    ctypes.c_void_p.in_dll(_stub, "stub_listener").value = ctypes.cast(_listeners[-1], ctypes.c_void_p).value
