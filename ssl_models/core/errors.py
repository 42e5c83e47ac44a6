"""The errors that scripts show without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something the user can put right. The message names the setting or file, its value and the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the names closest to `word`; empty if none is close."""
    close = get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def check_format_version(found: object, supported: int, what: object) -> None:
    """Refuse a stored file whose format this release does not know."""
    if not str(found).isdecimal() or not 1 <= int(str(found)) <= supported:
        raise UserError(
            f"{what} has format version {found}, and this release of ssl_models reads up to {supported}. "
            "Upgrade ssl_models to open it."
        )


class DoesNotFit(Exception):
    """The command should start again with this --max-batch-per-device."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"out of memory; at most {limit} samples at once may fit")
        self.limit = limit


_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",  # cuBLAS, cuSOLVER and cuDNN allocate for themselves, past torch's allocator.
    "_ALLOCATION_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED",  # No room for its handle.
    "unable to find an engine",  # No convolution's workspace fits.
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _OUT_OF_MEMORY)
    )
