"""A model's files from the Hugging Face Hub, through its cache.

Files are fetched one by one, as transformers and timm do, since some mirrors cannot list a repository. A file counts
as missing only once the Hub has said so. A failure to ask is an error.
"""

import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from ssl_models.core.errors import UserError, short_reason

_HUB_ID = re.compile(r"(?P<scheme>hf-hub:)?(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".pkl")
"""A location with one of these endings is a file, even if there is no such file."""


class FetchFailed(UserError):
    """The Hub gave neither a file nor the answer that there is none."""


def is_hub_id(location: object) -> bool:
    """Return whether it is text such as `owner/name` or `owner/name@revision`.

    Unless it starts with `hf-hub:`, it is a path if it ends like a file, or if a folder `owner` exists here.
    """
    match = _HUB_ID.fullmatch(location) if isinstance(location, str) else None
    if match is None:
        return False
    if match["scheme"]:
        return True
    return not match.string.endswith(FILE_ENDINGS) and not Path(match["owner"]).exists()


def fetch_first(location: str, names: Sequence[str]) -> Path | None:
    """Return the first of `names` that the model has, or None.

    They must be forms of the same content, since any that is cached stands in while the Hub cannot be asked.
    """
    revision = revision_of(location)
    for name in names:
        try:
            file = _fetch(location, name, revision)
        except FetchFailed:
            file = _first_in_cache(location, names, revision)
            if file is None:
                raise
        if file is not None:
            return file
    return None


def fetch_beside(location: str, fetched: Path, name: str) -> Path | None:
    """Return another file of the commit that `fetched` came from, or None if that commit has no such file."""
    commit = fetched.parent.name
    cached = _look_in_cache(location, name, commit)
    if cached is None:
        return _fetch(location, name, commit)
    return Path(cached) if isinstance(cached, str) else None


def repository_of(location: str) -> str:
    """Return the `owner/name` in a Hub id."""
    return location.removeprefix("hf-hub:").partition("@")[0]


def revision_of(location: str) -> str | None:
    """Return what follows the `@` in a Hub id, if it has one."""
    return location.partition("@")[2] or None


def _first_in_cache(location: str, names: Sequence[str], revision: str | None) -> Path | None:
    for name in names:
        cached = _look_in_cache(location, name, revision)
        if isinstance(cached, str):
            return Path(cached)
    return None


def _look_in_cache(location: str, name: str, revision: str | None) -> object:
    """Return the file's path as text, None if the cache knows nothing of it, or a mark that the Hub lacks it."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repository_of(location), name, revision=revision)


def _fetch(location: str, name: str, revision: str | None) -> Path | None:
    """Return the downloaded file, or None if the Hub says that there is none."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository_of(location), name, revision=revision))
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        # The client reports any other answer than the Hub's own "no such file" as a *local* entry that is not found.
        if isinstance(error, LocalEntryNotFoundError):
            reason = error.__cause__ or error
            response = getattr(reason, "response", None)
            is_missing = getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND
        else:
            reason = error
            is_missing = isinstance(error, EntryNotFoundError)
        if is_missing:
            return None
        cause = short_reason(reason)
        raise FetchFailed(
            f"{location} does not exist here, so it was taken for a Hub id, and its {name} could not be fetched: "
            f"{cause}\n{remedy_for(reason, location)}"
        ) from error


def remedy_for(error: BaseException, location: str) -> str:
    """Return what to do about a failed request for the model at `location`."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{repository_of(location)}"
        return f"It is gated. Accept its terms at {page}, and run `hf auth login`."
    if getattr(getattr(error, "response", None), "status_code", None) == HTTPStatus.TOO_MANY_REQUESTS:
        return "The Hub limits your requests. Try again in a few minutes; after `hf auth login` the limit is higher."
    return "Try again, or check the path or the id; a private model needs `hf auth login`."
