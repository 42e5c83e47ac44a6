"""Opening the two sides of a search: the collection, and a query, which is a file or the id of a stored video."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.training.machine.installation import has_usable_gpu
from ssl_models.video.extraction.extractor import Extractor
from ssl_models.video.features.sources import open_videos
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.encoder import EncoderLoader
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.queries import Query
from ssl_models.video.search.query_files import read_file, read_turned

_TURNED_SECONDS = 30
"""So much of a stored video is read again from its file, to be turned."""


def search_device() -> torch.device:
    """Return the device to search on, and turn off TF32 convolutions, as an extraction does."""
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda" if has_usable_gpu() else "cpu")


def open_collection(location: str, load_encoder: EncoderLoader | None = None) -> Collection:
    """Open a store or an HDF5 file for searching, and index what is new. Without an encoder, it uses the features."""
    videos = open_videos(location)
    device = search_device()
    encoder = None if load_encoder is None else load_encoder(videos).to(device)
    return Collection(videos, VideoEmbedder(encoder, device))


def stored_query(query: str, videos: Videos) -> int | None:
    """Return the index of the video whose id is exactly `query`, or None for a file that can be searched for."""
    if Path(query).expanduser().is_file():
        if not Path(videos.location).is_dir():
            raise UserError(f"{videos.location} does not say how its features were made. Give an id as --query.")
        return None
    index = videos.names.exactly(query)
    if index is None:
        similar = videos.names.candidates(query)
        example = videos.ids[similar[0] if similar else 0]
        raise UserError(f"--query is {query}, which is neither a file nor the id of a video, such as {example}.")
    try:
        videos.checked(index)
    except BrokenVideo as error:
        raise UserError(f"Cannot use {videos.name(index)}: {error}.") from None
    return index


def open_query(name: str, collection: Collection) -> tuple[Query, int | None]:
    """Return the prepared query, and its index if it is a stored video."""
    index = stored_query(name, collection.videos)
    if index is None:
        query = read_file(Path(name).expanduser(), collection.extractor.features, collection.device)
        return _whiten_and_prepare(query, collection), None
    query = collection.as_query(index)
    file = collection.unchanged_file(index)
    if file is None:
        return query, index
    turned = read_turned(file, query.middle(_TURNED_SECONDS), collection.extractor.features, collection.device)
    return replace(query, turned=tuple(_whiten_and_prepare(turn, collection) for turn in turned)), index


def read_query_frames(query: str, videos: Videos, device: torch.device) -> Tensor:
    """Return a query's (T, C) frames as the store would hold them, for `EmbeddingIndex.rank`."""
    index = stored_query(query, videos)
    if index is not None:
        return videos.frames(index)
    return Extractor.of_store(Path(videos.location)).extract(Path(query).expanduser(), device).frames


def _whiten_and_prepare(query: Query, collection: Collection) -> Query:
    return collection.prepared(query.whitened(collection.extractor.whitening))
