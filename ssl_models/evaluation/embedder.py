"""A network on the device, fed with the centres of images."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.shared import DataConfig
from ssl_models.data.batches import ImageBatch
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.images import Images, Rows
from ssl_models.data.loader import Loading
from ssl_models.data.views import CentreView
from ssl_models.errors import UserError
from ssl_models.evaluation.network import Network
from ssl_models.evaluation.passes import Measure, Passes
from ssl_models.nn.features import features
from ssl_models.training import hardware
from ssl_models.training.compiling import compiled_if_wanted

DEFAULT_BATCH = 128


class Embedder:
    """All processes call `stream` and `collect` together. `batch_size` counts the images of all of them."""

    def __init__(self, accelerator: Accelerator, network: Network, data: DataConfig, batch_size: int | None) -> None:
        if batch_size and network.config.eval_batch_size:
            raise UserError("--batch-size and --eval-batch-size both say how many images to embed at once. Keep one.")
        hardware.announce(accelerator)
        self.device, pixels = accelerator.device, network.description.preprocessing
        self._autocast = accelerator.autocast
        whole = nn.Sequential(network.backbone, network.projector)
        whole.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._pooled = compiled_if_wanted(whole, accelerator)
        self._dense = compiled_if_wanted(lambda images: features(network.backbone, images).map, accelerator)
        self.centre = CentreView(pixels).to(self.device)
        self.uncropped = CentreView(replace(pixels, crop_mode="squash", crop_share=1)).to(self.device)
        loading = Loading(
            workers=hardware.count_workers(data.num_workers, accelerator),
            device=self.device,
            autocast=accelerator.autocast,
            broken=BrokenFiles(data.max_broken_share, "It is left out."),
        )
        share = batch_size and math.ceil(batch_size / accelerator.num_processes)
        self.passes = Passes(
            whole, loading, network.config.eval_batch_size or share or DEFAULT_BATCH, data.canvas_for(pixels.image_size)
        )
        self._seen = 0

    def features(self, batch: ImageBatch) -> Tensor:
        """(B, D)."""
        images = self.centre(batch)
        with self._autocast():
            return self._pooled(images)

    def maps(self, batch: ImageBatch) -> Tensor:
        """(B, h, w, D), of the whole of each image."""
        images = self.uncropped(batch)
        with self._autocast():
            return self._dense(images).to(images.dtype)

    def stream(
        self, images: Images, measure: Measure | None = None, part: Rows | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As `Passes.stream`, by default of `features`. Unreadable files are named, and the values are finite."""
        found = False
        for indices, rows in self.passes.stream(images, measure or self.features, part):
            if (bad := indices[~rows.isfinite().all(1)]).numel():
                raise UserError(
                    f"The features of {images.name(int(bad[0]))} are not finite. Under fp16, use bf16 or float32; "
                    "otherwise --weights are damaged."
                )
            found = True
            yield indices, rows
        if not found and part is None:
            raise self.passes.nothing_readable(images)
        self._seen += len(images if part is None else part)
        self.passes.loading.broken.report(max(self._seen, len(images)))

    def collect(self, images: Images, measure: Measure | None = None) -> tuple[Tensor, Tensor]:
        """The indices of the readable images, and their rows."""
        return fill(self.stream(images, measure), len(images))


def fill(stream: Iterator[tuple[Tensor, Tensor]], most: int, keep: bool = True) -> tuple[Tensor, Tensor]:
    """All of a stream in one allocation. A process that does not `keep` the rows only takes part."""
    indices, rows, used = torch.zeros(most, dtype=torch.int64), torch.zeros(0, 0), 0
    for part_indices, part in stream:
        if keep:
            rows = rows if used else part.new_empty(most, part.shape[1])
            indices[used : used + len(part)], rows[used : used + len(part)] = part_indices, part
            used += len(part)
    return indices[:used], rows[:used]
