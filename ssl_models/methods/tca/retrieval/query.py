"""What a search looks for: a video file, or a stored video."""

from pathlib import Path

import torch
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.extractor import Extractor
from ssl_models.methods.tca.features.names import Names
from ssl_models.methods.tca.features.videos import BrokenVideo, Videos


def read_query(query: str, videos: Videos, device: torch.device) -> tuple[Tensor, Tensor, int | None]:
    """Its frames, their times, and its place if it is a stored video."""
    if (file := Path(query).expanduser()).is_file():
        if not Path(videos.location).is_dir():
            raise UserError(f"{videos.location} does not say how its features were made. Give an id as --query.")
        stored = Extractor.of_store(Path(videos.location)).extract(file, device)
        return stored.frames, stored.times, None
    # A path that leads nowhere must not pass for a stored video of the same name.
    index = Names(videos.ids).find(query)
    if index is None or query.count("/") > videos.ids[index].count("/"):
        raise UserError(f"--query is {query}, which is neither a file nor the id of a video, such as {videos.ids[0]}.")
    try:
        return videos.checked(index), videos.times(index), index
    except BrokenVideo as error:
        raise UserError(f"Cannot use {videos.name(index)}: {error}.") from None
