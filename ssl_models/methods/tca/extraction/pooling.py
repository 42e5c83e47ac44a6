"""A frame's features: the four stages of a backbone, each pooled to one unit vector (Kordopatis-Zilos et al. 2019)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.data.views import Standardize
from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.reader import FrameBatch
from ssl_models.methods.tca.features.shards import Stored
from ssl_models.preprocessing import Preprocessing

_STAGES = 4


def pool(maps: Sequence[Tensor], pooling: str) -> Tensor:
    """(N, C, H, W) maps -> (N, sum of C), by "imac" or "l3_irmac"."""
    pooled = []
    for x in maps:
        x = F.normalize(x.float())
        if pooling == "imac":
            pooled.append(F.normalize(x.amax((2, 3))))
        else:
            step = 2 * min(x.shape[2:]) // 7
            pooled.append(F.normalize(F.normalize(F.max_pool2d(x, 3 * step // 2, step)).sum((2, 3))))
    return torch.cat(pooled, 1)


class FrameFeatures(nn.Module):
    def __init__(self, backbone: Any, preprocessing: Preprocessing, pooling: str) -> None:
        super().__init__()
        self.backbone, self.standardize, self.pooling = backbone, Standardize(preprocessing), pooling
        self.size = preprocessing.image_size
        try:
            self.width = self.eval()(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise UserError(
                f"--weights give no four stages that --pooling {pooling} can pool at --image-size {self.size} "
                f"({error}). Use a ResNet, and for l3_irmac 128 pixels or more."
            ) from None

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return pool(
            self.backbone.forward_intermediates(self.standardize(pixels), _STAGES, intermediates_only=True),
            self.pooling,
        )

    def of_videos(self, batches: Iterable[FrameBatch], broken: dict[str, str]) -> Iterator[list[Stored]]:
        """For each file as it ends, its video and copies, which are none if it is added to `broken`."""
        found: dict[str, list[tuple[float, Tensor]]] = defaultdict(list)
        for batch in batches:
            for (name, time), row in zip(batch.owners, self(batch.pixels).cpu() if batch.owners else (), strict=True):
                found[name].append((time, row.half()))
            broken |= batch.broken
            for job in batch.ended:
                videos = []
                for entry, own in ((entry, found.pop(entry.id, [])) for entry in job.entries):
                    if job.file not in broken:
                        times, rows = zip(*own, own[-1], strict=True)  # The authors' features end on a repeat.
                        videos.append(Stored(entry, torch.stack(rows), torch.tensor(times)))
                if not all(video.frames.isfinite().all() for video in videos):
                    broken[job.file], videos = "the backbone gives features that are not finite", []
                yield videos
