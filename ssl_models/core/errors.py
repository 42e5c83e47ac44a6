"""The errors that scripts show without a traceback, and helpers that recognise and word them."""

from collections.abc import Iterable
from difflib import get_close_matches

_SIGNS_OF_NO_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",  # cuBLAS, cuSOLVER and cuDNN allocate for themselves, past torch's allocator.
    "_ALLOCATION_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED",  # No room for its handle.
    "unable to find an engine",  # No convolution's workspace fits.
    "Unable to find a valid cuDNN algorithm",
)
"""Parts of the messages with which torch reports a lack of memory."""

_LONGEST_REASON = 300


class UserError(Exception):
    """Something the user can put right. The message names the setting or file, its value and the remedy."""


class DoesNotFit(Exception):
    """The first steps ran out of memory, and the command should start again with `limit` as --max-batch-per-device."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"out of memory; at most {limit} samples at once may fit")
        self.limit = limit


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the names closest to `word`. It is empty if none is."""
    close_names = get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close_names)}?" if close_names else ""


def short_reason(error: BaseException) -> str:
    """Return the first line of another library's error, cut to a length that suits a message."""
    return str(error).strip().partition("\n")[0][:_LONGEST_REASON]


def check_format_version(found: object, supported: int, what: object) -> None:
    """Refuse the stored file `what` unless its format version, `found`, is a whole number from 1 to `supported`."""
    version = str(found)
    if not version.isdecimal() or not 1 <= int(version) <= supported:
        raise UserError(
            f"{what} has format version {version}, and this release of ssl_models reads up to {supported}. "
            "Upgrade ssl_models to open it."
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` says that the memory of the host or of a device has run out."""
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)
