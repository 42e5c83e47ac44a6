"""The error that scripts show without a traceback."""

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
