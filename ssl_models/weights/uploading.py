"""Uploading a run's weights and model card to the Hub. The token stays with huggingface_hub, and is never read here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssl_models.core.errors import UserError, short_reason
from ssl_models.weights.card import network_card
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_metadata
from ssl_models.weights.hub import remedy_for

log = logging.getLogger(__name__)


def prepare_repository(repository: str, may_be_public: bool) -> str:
    """Create the repository unless it exists, and return its whole id. One that is public unasked is refused."""
    from huggingface_hub import HfApi

    with _asking_the_hub(repository, "Writing to the Hub needs `hf auth login`, with a token that may write."):
        api = HfApi()
        whole_id = api.create_repo(repository, private=not may_be_public, exist_ok=True).repo_id
        api.auth_check(whole_id, write=True)  # For a repository that exists, a token that only reads has come this far.
        is_private = api.model_info(whole_id).private
    if not is_private and not may_be_public:
        raise UserError(f"{whole_id} is public on the Hub. Give another --push-to-hub, or add --hub-public.")
    return whole_id


def upload_run(folder: Path, repository: str, may_be_public: bool) -> None:
    """Upload, as one commit, the backbone of the finished run in `folder` or else its whole network."""
    from huggingface_hub import CommitOperationAdd, HfApi

    metadata = ModelMetadata.from_metadata(read_metadata(folder / FILE_NAME), folder / FILE_NAME)
    assert metadata is not None
    files: dict[str, Path | bytes]
    if metadata.kind == "backbone":
        files = {name: folder / BACKBONE_FOLDER / name for name in (FILE_NAME, "config.json", "README.md")}
    else:
        files = {FILE_NAME: folder / FILE_NAME, "README.md": network_card(metadata).encode()}
    try:
        whole_id = prepare_repository(repository, may_be_public)
        with _asking_the_hub(whole_id, ""):
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            HfApi().create_commit(whole_id, additions, commit_message=f"{metadata.method}, step {metadata.step}")
    except UserError as error:
        raise UserError(f"{error}\nThe run in {folder} is whole. The same command again only uploads it.") from None
    log.info(f"Uploaded to {whole_id} on the Hub.")


@contextmanager
def _asking_the_hub(repository: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        reason = short_reason(error)
        raise UserError(
            f"--push-to-hub {repository} failed: {reason}\n{remedy_for(error, repository)} {advice}"
        ) from None
