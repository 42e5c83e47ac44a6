"""The videos that a search compares with: their frames as unit rows, which of those are blank, and a shortlist."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.stores import Rows
from ssl_models.video.extraction.extractor import Extractor
from ssl_models.video.extraction.files import stamp_of
from ssl_models.video.features.store import BACKBONE_FILE, StoreRecord
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.index import EmbeddingIndex, IndexedVideo, compute_once_per_video, index_folder
from ssl_models.video.search.blank_frames import Background, draw_cards
from ssl_models.video.search.queries import Query, distinct_times
from ssl_models.video.search.sketches import WINDOW, Sketches, random_projection, sketch_query, sketch_stored

_BACKGROUND_VIDEOS = 128
_BACKGROUND_FRAMES_PER_VIDEO = 8
_CACHED_VIDEOS = 64


class Frames(NamedTuple):
    """A stored video as a search compares it, without repeated frames."""

    rows: Tensor
    """(T, D), of unit length; zero where the frame is blank."""
    times: np.ndarray
    """(T,) seconds."""


class Collection:
    """Videos that are ready to be searched.

    Opening one sketches the videos that are new. What it computes is kept in the store's index, so a store needs no
    new extraction for it.

    Attributes:
        videos: All stored videos, altered copies and broken ones included.
        indices: Those of them that can be found, rising.
        frames: Returns the `Frames` of one of `indices`. The latest few are cached.
        record: The store's record, or None where the features came without their backbone.
        folder: Where the sketches and the calibration are kept.
        projection: The matrix that turns frames into sketches.
    """

    def __init__(self, videos: Videos, embedder: VideoEmbedder) -> None:
        self.videos = videos
        self.embedder = embedder
        self.device = embedder.device
        # A VLAD's rows have no time, so with one the plain frames are compared.
        frame_embedder = embedder if embedder.encodes_frames else VideoEmbedder(None, self.device)
        self._encoded_videos = EmbeddingIndex(videos, embedder) if embedder.encodes_frames else None
        self.folder = index_folder(videos, frame_embedder) / "copies"
        store = Path(videos.location)
        self.record = StoreRecord.read(store) if (store / BACKBONE_FILE).is_file() else None

        self._background = self._open_background()
        self._is_centred = bool(self._background.centre.any())
        self.projection = random_projection(self._background.cards.shape[1]).to(self.device)
        self._stored_sketches, self.indices, self._sketch_indices = compute_once_per_video(
            self.folder, videos, "Indexing", self._sketch
        )
        self.frames = lru_cache(_CACHED_VIDEOS)(self._read_frames)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def extractor(self) -> Extractor:
        """The store's backbone and whitening, loaded on first use."""
        return Extractor.of_store(Path(self.videos.location))

    @cached_property
    def sketches(self) -> Sketches:
        """The sketches of all videos, loaded on first use. Their videos are positions in `indices`."""
        stored = self._stored_sketches
        return Sketches(stored.all_frames(self._sketch_indices), stored.lengths[self._sketch_indices], self.device)

    def file(self, index: int) -> Path | None:
        """Return a video's file, if the store knows it and it is still there."""
        return self.record.file_of(self.videos.ids[index]) if self.record else None

    def unchanged_file(self, index: int) -> Path | None:
        """Return a video's file, if it is still there and its size and ends are as at its extraction."""
        file = self.file(index)
        return file if file is not None and self.videos.stamps[index].startswith(stamp_of(file)) else None

    def rows_of(self, indices: Rows) -> Tensor:
        """Return the unit rows of several videos, end to end. Unlike `frames`, it keeps repeated frames."""
        source = self._encoded_videos or self.videos
        frames = torch.cat([source.frames(index) for index in indices.tolist()])
        return self._unit_or_blank(frames.to(self.device).float())

    def blankness(self, rows: Tensor) -> Tensor:
        """Return each unit row's highest cosine with a drawn card."""
        return (rows @ self._background.cards.T).amax(-1)

    def prepared(self, query: Query) -> Query:
        """Turn a query with the store's kind of features into unit rows, which are zero where it is blank."""
        views = self._unit(torch.stack([self._encode(view) for view in query.views]))
        is_informative = self.blankness(views[0]) < self._background.blank_cosine
        turned = tuple(map(self.prepared, query.turned))
        return Query(views * is_informative[:, None], query.times, query.edges, turned)

    def as_query(self, index: int) -> Query:
        """Return a stored video as a prepared query."""
        rows, times = self.frames(index)
        return Query.of_stored(rows, torch.from_numpy(times))

    def shortlist(self, query: Query, count: int) -> Rows:
        """Return the `count` or fewer of `indices` that are likeliest to share a stretch with a prepared query."""
        return self.shortlists(replace(query, turned=()), count, turned_count=0, copies=0)[0]

    def shortlists(self, query: Query, count: int, turned_count: int, copies: int) -> list[Rows]:
        """Return a rising shortlist for a prepared query, and then one of `turned_count` for each of its turns.

        Each has room for so many `copies` of one video.
        """
        counts = [count] + [turned_count] * len(query.turned)
        if len(self) <= min(counts):
            return [self.indices for _ in counts]
        window_sets = [sketch_query(query.views.sum(0), query.times, self.projection)]
        for turn in query.turned:
            # The windows of a turn do not overlap, so that the three cost no more than the upright query.
            window_sets.append(sketch_query(turn.views[0], turn.times, self.projection)[::WINDOW])
        without_blank_windows = [windows[windows.any(1)] for windows in window_sets]

        shortlists = []
        for merits, limit in zip(self.sketches.merits(without_blank_windows, copies), counts, strict=True):
            candidates = int(merits.isfinite().sum())
            if len(self) <= limit or not candidates:
                shortlists.append(self.indices[:limit])
            else:
                best = merits.topk(min(limit, candidates)).indices.numpy()
                shortlists.append(self.indices[np.sort(best)])
        return shortlists

    def _stored_frames(self, index: int) -> Tensor:
        """Return a video's frames on the device, as the encoder gives them if there is one."""
        return (self._encoded_videos or self.videos).frames(index).to(self.device, torch.float32)

    def _encode(self, frames: Tensor) -> Tensor:
        """Return for (T, C) features what `_stored_frames` would."""
        if self._encoded_videos:
            return self.embedder([frames]).rows.float()
        return frames.to(self.device, torch.float32)

    def _unit(self, frames: Tensor) -> Tensor:
        rows = F.normalize(frames, dim=-1)
        return F.normalize(rows.sub_(self._background.centre), dim=-1) if self._is_centred else rows

    def _unit_or_blank(self, frames: Tensor) -> Tensor:
        """Return unit rows, which are zero where the frame is blank."""
        rows = self._unit(frames)
        is_blank = self.blankness(rows) >= self._background.blank_cosine
        return rows.index_fill_(0, is_blank.nonzero()[:, 0], 0)

    def _read_frames(self, index: int) -> Frames:
        times = self.videos.times(index)
        distinct = distinct_times(times)
        rows = self._unit_or_blank(self._stored_frames(index)[distinct])
        return Frames(rows, times.numpy()[distinct].astype(np.float64))

    def _sketch(self, missing: Rows, broken: BrokenFiles) -> Iterator[IndexedVideo]:
        for index in missing.tolist():
            try:
                self.videos.checked(index)
                yield index, sketch_stored(self._unit_or_blank(self._stored_frames(index)), self.projection), None
            except BrokenVideo as error:
                broken.note({self.videos.name(index): str(error)})

    def _open_background(self) -> Background:
        """Return the kept background. The first search fixes it, as the stored sketches depend on it."""
        file = self.folder / "background.safetensors"
        if not file.is_file():
            self._fit_background().write(file)
        return Background.read(file, self.device)

    def _fit_background(self) -> Background:
        indices = self._encoded_videos.indices if self._encoded_videos else self.videos.without_copies()
        samples = []
        for index in filter(self._is_usable, indices[:: len(indices) // _BACKGROUND_VIDEOS + 1].tolist()):
            frames = self._stored_frames(index)
            samples.append(F.normalize(frames[:: len(frames) // _BACKGROUND_FRAMES_PER_VIDEO + 1]))
        if self.record is None or not samples:
            return Background.unknown(samples[0].shape[1] if samples else self.videos.width)

        features = self.extractor.features.to(self.device)
        whitening = self.extractor.whitening
        cards = features(draw_cards(features.size).to(self.device))
        if whitening is not None:
            cards = whitening(cards)
        cards = F.normalize(torch.cat([self._encode(card[None]) for card in cards]))  # Each is a video of one frame.
        return Background.fit(cards, samples, is_whitened=whitening is not None)

    def _is_usable(self, index: int) -> bool:
        try:
            self.videos.checked(index)
        except BrokenVideo:
            return False
        return True
