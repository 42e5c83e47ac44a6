"""Parquet files and WebDataset shards on object storage, by any URL that fsspec opens."""

import re
from urllib.parse import urlsplit

from ssl_models.core.errors import UserError, short_reason
from ssl_models.data.sources.folders import is_hidden

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_NUMBER_RANGE = re.compile(r"\{(?P<first>\d{1,6})\.\.(?P<last>\d{1,6})\}")


def is_url(location: str) -> bool:
    """Return whether a location begins like s3:// or https://."""
    return _URL.match(location) is not None


def with_numbers(pattern: str) -> list[str] | None:
    """Return what a pattern with a range such as `{000..127}` stands for, or None if it has none."""
    number_range = _NUMBER_RANGE.search(pattern)
    if number_range is None:
        return None
    before = pattern[: number_range.start()]
    after = pattern[number_range.end() :]
    digits = len(number_range["first"])
    numbers = range(int(number_range["first"]), int(number_range["last"]) + 1)
    return [f"{before}{number:0{digits}}{after}" for number in numbers]


def list_url(url: str, flag: str) -> list[str]:
    """Return the sorted URLs of the files that a URL names: one file, a folder, a pattern with `*`, or a range."""
    import fsspec

    parts = urlsplit(url)
    if parts.password or "=" in parts.query:
        raise UserError(
            f"{flag} is a URL with a password or a signature, which a run would store and print. Give the plain URL, "
            "and the credentials as that storage's own library takes them, such as in AWS_PROFILE."
        )
    numbered = with_numbers(url)
    if numbered is not None:
        return numbered
    try:
        storage, path = fsspec.core.url_to_fs(url)
        is_one_file = "*" not in url and url.lower().endswith((".parquet", ".tar"))
        if is_one_file:
            return [url]
        paths = storage.glob(path) if "*" in path else storage.find(path)
    except Exception as error:  # Each storage has errors of its own. A missing package says which to install.
        reason = short_reason(error)
        raise UserError(f"{flag} is {url}, which cannot be listed: {reason}") from error
    return sorted(storage.unstrip_protocol(path) for path in paths if not is_hidden(path.rpartition("/")[2]))
