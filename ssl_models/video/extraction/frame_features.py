"""From pixels to one vector for each frame: a backbone's four stages, pooled as in TCA (Shao et al. 2021)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.views.standardize import Standardize
from ssl_models.video.extraction.reader import FrameBatch
from ssl_models.video.features.shards import Stored, StoredVideo

_STAGES = 4

_TimedRows = list[tuple[float, Tensor]]
"""The time and the features of each frame of a video."""


def pool(maps: Sequence[Tensor], pooling: str) -> Tensor:
    """Pool each (N, C, H, W) map to unit length, and return them side by side as (N, sum of C).

    "imac" takes each channel's maximum over the frame. "l3_irmac" sums the unit maxima of 3x3 overlapping regions.
    """
    pooled = []
    for feature_map in maps:
        feature_map = F.normalize(feature_map.float())
        if pooling == "imac":
            vectors = feature_map.amax((2, 3))
        else:
            stride = 2 * min(feature_map.shape[2:]) // 7
            regions = F.max_pool2d(feature_map, kernel_size=3 * stride // 2, stride=stride)
            vectors = F.normalize(regions).sum((2, 3))
        pooled.append(F.normalize(vectors))
    return torch.cat(pooled, 1)


class FrameFeatures(nn.Module):
    """Turns squares of `size` pixels into `width` values each, before any whitening."""

    def __init__(self, backbone: Any, preprocessing: Preprocessing, pooling: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.standardize = Standardize(preprocessing)
        self.pooling = pooling
        self.size = preprocessing.image_size
        self.eval()
        try:
            self.width = self(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise UserError(
                f"--weights give no four stages that --pooling {pooling} can pool at --image-size {self.size} "
                f"({error}). Use a ResNet, and for l3_irmac 128 pixels or more."
            ) from None

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Return (N, width) features for (N, 3, size, size) pixels from 0 to 255."""
        stages = self.backbone.forward_intermediates(self.standardize(pixels), indices=_STAGES, intermediates_only=True)
        return pool(stages, self.pooling)

    def of_videos(
        self, batches: Iterable[FrameBatch], broken: dict[str, str], damaged: dict[str, str]
    ) -> Iterator[list[Stored]]:
        """Yield, for each file as it ends, its video and altered copies.

        A file that cannot be used yields an empty list and is added to `broken`, and one that lost some frames is
        added to `damaged`, each with its reason.
        """
        unfinished: dict[str, _TimedRows] = defaultdict(list)
        for batch in batches:
            if batch.owners:
                for (name, time), row in zip(batch.owners, self(batch.pixels).cpu(), strict=True):
                    unfinished[name].append((time, row.half()))
            broken |= batch.broken
            damaged |= batch.damaged
            for job in batch.ended:
                finished = [(entry, unfinished.pop(entry.id, [])) for entry in job.entries]
                if job.file in broken:
                    yield []
                    continue
                videos = [_assemble(entry, rows, *batch.versions[job.file]) for entry, rows in finished]
                if all(video.frames.isfinite().all() for video in videos):
                    yield videos
                else:
                    broken[job.file] = "the backbone gives features that are not finite"
                    yield []


def _assemble(entry: StoredVideo, timed_rows: _TimedRows, checksum: str, modified: int) -> Stored:
    times, rows = zip(*timed_rows, timed_rows[-1], strict=True)  # The authors' features end on a repeat.
    return Stored(entry._replace(checksum=checksum, modified=modified), torch.stack(rows), torch.tensor(times))
