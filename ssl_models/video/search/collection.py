"""The videos that a search compares with: their frames as unit rows, which of those are blank, and a shortlist."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.errors import check_format_version
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Rows
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.video.extraction.collection import stamp_of
from ssl_models.video.extraction.extractor import Extractor
from ssl_models.video.features.store import BACKBONE_FILE, FORMAT_VERSION, StoreRecord
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.index import EmbeddingIndex, Made, index_folder, kept_for_each
from ssl_models.video.search.cards import draw_cards
from ssl_models.video.search.queries import Query, distinct_times
from ssl_models.video.search.sketches import WINDOW, Sketches, projection, sketch_query, sketch_stored
from ssl_models.weights.files import read_metadata, read_weights

_SAMPLED_VIDEOS, _SAMPLED_FRAMES = 128, 8
_BLANK = 0.7
"""The cosine with a drawn card from which a frame is one. Title cards reach 0.8, and dark scenes 0.6."""


class Frames(NamedTuple):
    rows: Tensor
    """(T, D), of unit length; zero where the frame is blank."""
    times: np.ndarray


class Collection:
    """What it computes is kept in the store's index, so a store needs no new extraction for it."""

    def __init__(self, videos: Videos, embedder: VideoEmbedder) -> None:
        self.videos, self.embedder, self.device = videos, embedder, embedder.device
        self._embedder = (
            embedder if embedder.encoder and embedder.encoder.spec.keeps_time else VideoEmbedder(None, self.device)
        )
        self._index = EmbeddingIndex(videos, embedder) if self._embedder.encoder else None
        self.folder = index_folder(videos, self._embedder) / "copies"
        self.record = (
            StoreRecord.read(Path(videos.location)) if Path(videos.location, BACKBONE_FILE).is_file() else None
        )
        self._cards, self._centre, self._blank = self._background()
        self._is_centred = bool(self._centre.any())
        self.signs = projection(self._cards.shape[1]).to(self.device)
        self._kept, self.indices, self._places = kept_for_each(self.folder, videos, "Indexing", self._sketch)
        self.frames = lru_cache(64)(self._frames)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor.of_store(Path(self.videos.location))

    def _stored(self, index: int) -> Tensor:
        return (self._index or self.videos).frames(index).to(self.device, torch.float32)

    def _encoded(self, frames: Tensor) -> Tensor:
        return self._embedder([frames]).rows.float() if self._index else frames.to(self.device, torch.float32)

    def _background(self) -> tuple[Tensor, Tensor, float]:
        """The drawn cards, what all frames share, and the cosine of a blank frame. The first search fixes them."""
        if not (file := self.folder / "background.safetensors").is_file():
            tensors = {name: x.cpu().contiguous() for name, x in self._find_background().items()}
            write_atomically(file, safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION)}))
        check_format_version(read_metadata(file).get("format_version"), FORMAT_VERSION, file)
        found = read_weights(file)[0]
        return found["cards"].to(self.device), found["centre"].to(self.device), float(found["blank"])

    def _find_background(self) -> dict[str, Tensor]:
        usable = self._index.indices if self._index else self.videos.without_copies()
        sample = [self._stored(x) for x in usable[:: len(usable) // _SAMPLED_VIDEOS + 1].tolist() if self._is_usable(x)]
        sample = [F.normalize(x[:: len(x) // _SAMPLED_FRAMES + 1]) for x in sample]
        width = sample[0].shape[1] if sample else self.videos.width
        cards, centre = torch.zeros(1, width, device=self.device), torch.zeros(width, device=self.device)
        if self.record is None or not sample:
            return {"cards": cards, "centre": centre, "blank": torch.tensor(_BLANK)}
        features, whitening = self.extractor.features.to(self.device), self.extractor.whitening
        drawn = features(draw_cards(features.size).to(self.device))
        cards = F.normalize(torch.cat([self._encoded(x[None]) for x in (whitening(drawn) if whitening else drawn)]))
        if whitening is None:  # Otherwise all frames would be alike.
            centre = torch.stack([x.mean(0) for x in (*sample, cards)]).mean(0)
        cards = F.normalize(cards - centre)
        # With weak features, or in a collection of slides, most frames are like the cards.
        usual = (F.normalize(torch.cat(sample) - centre) @ cards.T).amax(1).quantile(0.4)
        return {"cards": cards, "centre": centre, "blank": ((1 + usual) / 2).clamp(_BLANK, 0.98)}

    def _is_usable(self, index: int) -> bool:
        try:
            return len(self.videos.checked(index)) > 0
        except BrokenVideo:
            return False

    def _unit(self, frames: Tensor) -> Tensor:
        rows = F.normalize(frames, dim=-1)
        return F.normalize(rows.sub_(self._centre), dim=-1) if self._is_centred else rows

    def blankness(self, rows: Tensor) -> Tensor:
        """Each unit row's highest cosine with a card."""
        return (rows @ self._cards.T).amax(-1)

    def _informative(self, frames: Tensor) -> Tensor:
        rows = self._unit(frames)
        return rows.index_fill_(0, (self.blankness(rows) >= self._blank).nonzero()[:, 0], 0)

    def _frames(self, index: int) -> Frames:
        times = self.videos.times(index)
        kept = distinct_times(times)
        return Frames(self._informative(self._stored(index)[kept]), times.numpy()[kept].astype(np.float64))

    def rows_of(self, indices: Rows) -> Tensor:
        """Those of several videos, end to end, with any repeated frames."""
        return self._informative(
            torch.cat([(self._index or self.videos).frames(x) for x in indices.tolist()]).to(self.device).float()
        )

    def prepared(self, query: Query) -> Query:
        """A query with the store's features, as unit rows that are zero where it is blank."""
        views = self._unit(torch.stack([self._encoded(view) for view in query.views]))
        is_informative = self.blankness(views[0]) < self._blank
        turned = tuple(map(self.prepared, query.turned))
        return Query(views * is_informative[:, None], query.times, query.edges, turned)

    def file(self, index: int) -> Path | None:
        """Return a video's file, if the store knows it and it is still there."""
        return self.record.file_of(self.videos.ids[index]) if self.record else None

    def unchanged_file(self, index: int) -> Path | None:
        """As `file`, and None for one whose size or ends have changed since its extraction."""
        file = self.file(index)
        return file if file is not None and self.videos.stamps[index].startswith(stamp_of(file)) else None

    def as_query(self, index: int) -> Query:
        """A stored video, prepared."""
        rows, times = self.frames(index)
        return Query.of_stored(rows, torch.from_numpy(times))

    def _sketch(self, missing: Rows, broken: BrokenFiles) -> Iterator[Made]:
        for index in missing.tolist():
            try:
                self.videos.checked(index)
                yield index, sketch_stored(self._informative(self._stored(index)), self.signs), None
            except BrokenVideo as error:
                broken.note({self.videos.name(index): str(error)})

    @cached_property
    def sketches(self) -> Sketches:
        """Their videos are places in `indices`."""
        return Sketches(self._kept.all_frames(self._places), self._kept.lengths[self._places], self.device)

    def shortlist(self, query: Query, count: int) -> Rows:
        """Return up to `count` of `indices`, rising, for a prepared query."""
        return self.shortlists(replace(query, turned=()), count, 0, 0)[0]

    def shortlists(self, query: Query, count: int, turned_count: int, alike: int) -> list[Rows]:
        """As `shortlist`, for the query and then for each of its turns. There is room for `alike` copies of a video."""
        counts = [count, *(turned_count for _ in query.turned)]
        if len(self) <= min(counts):
            return [self.indices for _ in counts]
        windows = [sketch_query(query.views.sum(0), query.times, self.signs)]
        # The windows of a turn do not overlap, so that the three cost no more than the upright query.
        windows += [sketch_query(turn.views[0], turn.times, self.signs)[::WINDOW] for turn in query.turned]
        all_merits = self.sketches.merits([part[part.any(1)] for part in windows], alike)
        lists = []
        for merits, most in zip(all_merits, counts, strict=True):
            likely = int(merits.isfinite().sum())
            if len(self) <= most or not likely:
                lists.append(self.indices[:most])
            else:
                lists.append(self.indices[np.sort(merits.topk(min(most, likely)).indices.numpy())])
        return lists
