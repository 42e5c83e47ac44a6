"""What stands in for the classes that another program's pickle names, so that none of their code runs."""

from typing import Any

INERT = (
    "argparse.Namespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
)
"""What programs store beside their tensors, such as their settings. Each is read as an object that does nothing."""


class Recorded:
    """Stands in for a class that a pickle names, and only records what the pickle gives it.

    Even NumPy's own classes can be made to treat a file's bytes as pointers.
    """

    arguments: tuple[Any, ...]
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state
