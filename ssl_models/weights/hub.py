"""Weights on the Hugging Face Hub."""

import re
from pathlib import Path

from ssl_models.errors import UserError

_HUB_ID = re.compile(r"(hf-hub:)?(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".pkl")


def is_hub_id(location: object) -> bool:
    """Text such as `owner/name` or `owner/name@revision`, unless a folder `owner` exists here."""
    if not isinstance(location, str) or not (match := _HUB_ID.fullmatch(location)):
        return False
    return bool(match[1]) or not (location.endswith(_FILE_ENDINGS) or Path(match["owner"]).exists())


def absolute_or_hub_id(location: str) -> str:
    return location if is_hub_id(location) else str(Path(location).expanduser().absolute())


def download(location: str) -> Path:
    """The folder in the Hub's cache. Only the weights and their config are fetched."""
    from huggingface_hub import snapshot_download

    repository, _, revision = location.removeprefix("hf-hub:").partition("@")
    try:
        return Path(
            snapshot_download(
                repository, revision=revision or None, allow_patterns=["model.safetensors", "config.json"]
            )
        )
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{location} does not exist here, so it was taken for a Hub id, and could not be fetched: {cause}\n"
            "Check the path or the id; a private model needs `hf auth login`."
        ) from error
