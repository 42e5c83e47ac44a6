"""A backbone on the device, which turns images into pooled features or feature maps."""

import math
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.stores import Rows
from ssl_models.data.views.centre_view import CentreView
from ssl_models.evaluation.backbone import (
    BackboneWithPreprocessing,
)
from ssl_models.evaluation.passes import Measure, Passes
from ssl_models.training.machine.compiling import compiled_if_wanted
from ssl_models.training.machine.hardware import announce, count_workers

DEFAULT_BATCH_SIZE_PER_PROCESS = 128


class Embedder:
    """Embeds images with a frozen backbone, sharing the work among the processes.

    All processes must call its methods together, and must call `fit_to` or `use` first.

    Args:
        accelerator: Gives the device, the precision and the processes.
        network: The backbone, whose preprocessing need not be final yet.
        data: How the images are read.
        batch_size: Images embedded at once, over all processes.
    """

    def __init__(
        self, accelerator: Accelerator, network: BackboneWithPreprocessing, data: DataConfig, batch_size: int | None
    ) -> None:
        if batch_size and network.config.eval_batch_size:
            raise UserError("--batch-size and --eval-batch-size both say how many images to embed at once. Keep one.")
        announce(accelerator)
        self.network = network
        self.device = accelerator.device
        self._accelerator = accelerator
        self._data = data
        if batch_size:
            self._batch_size_per_process = math.ceil(batch_size / accelerator.num_processes)
        else:
            self._batch_size_per_process = network.config.eval_batch_size or DEFAULT_BATCH_SIZE_PER_PROCESS
        self._images_seen = 0

    def fit_to(self, images: Images) -> None:
        """Get ready to embed, with the mapping of pixel values that `images` need, unless the weights state one."""
        self.use(self.network.fitted_to(images, self._data.pixels))

    def use(self, network: BackboneWithPreprocessing) -> None:
        """Get ready to embed with `network`, whose preprocessing is final."""
        self.network = network
        model = nn.Sequential(network.backbone, network.projector)
        model.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

        def feature_map(images: Tensor) -> Tensor:
            return adapt(network.backbone).features(images).map

        self._pooled_features = compiled_if_wanted(model, self._accelerator)
        self._feature_map = compiled_if_wanted(feature_map, self._accelerator)
        self.centre = CentreView(network.preprocessing).to(self.device)
        self.uncropped = CentreView(network.preprocessing.with_crop("whole")).to(self.device)
        loading = Loading(
            workers=count_workers(self._data.num_workers, self._accelerator),
            device=self.device,
            autocast=self._accelerator.autocast,
            broken=BrokenFiles(self._data.max_broken_share, "It is left out."),
        )
        canvas_size = self._data.canvas_for(network.preprocessing.image_size)
        self.passes = Passes(model, loading, self._batch_size_per_process, canvas_size, network.preprocessing.reading)

    def features(self, batch: ImageBatch) -> Tensor:
        """Return the (B, D) pooled features of a batch."""
        images = self.centre(batch)
        with self._accelerator.autocast():
            return self._pooled_features(images)

    def maps(self, batch: ImageBatch) -> Tensor:
        """Return the (B, h, w, D) feature maps of a batch. Each covers its whole image, whatever the crop."""
        images = self.uncropped(batch)
        with self._accelerator.autocast():
            return self._feature_map(images).to(images.dtype)

    def collect(self, images: Images, measure: Measure | None = None) -> tuple[Tensor, Tensor]:
        """Return the (N,) indices of the readable images and their (N, D) rows, as `stream` yields them."""
        return collect_rows(self.stream(images, measure), len(images))

    def stream(self, images: Images, measure: Measure | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices of the readable images and their rows, in order and a few batches at a time.

        The rows are those of `measure`, by default the pooled features. Unreadable files are named in the log, and
        values that are not finite are refused.
        """
        has_rows = False
        for indices, rows in self.passes.stream(images, measure or self.features):
            _refuse_nonfinite(images, indices, rows)
            has_rows = True
            yield indices, rows
        if not has_rows:
            raise self.passes.nothing_readable(images)
        self._report_broken(images, len(images))

    def stream_with_checksums(self, images: Images, samples: Rows) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the indices, pooled features and checksums of the readable images among `samples`."""
        batches = self.passes.stream_with_checksums(images, self.features, samples)
        for indices, rows, checksums in batches:
            _refuse_nonfinite(images, indices, rows)
            yield indices, rows, checksums
        self._report_broken(images, len(samples))

    def _report_broken(self, images: Images, newly_seen: int) -> None:
        self._images_seen += newly_seen
        self.passes.loading.broken.report(max(self._images_seen, len(images)))


def collect_rows(stream: Iterator[tuple[Tensor, Tensor]], capacity: int, keep: bool = True) -> tuple[Tensor, Tensor]:
    """Return all indices and rows of a stream, which are copied into one allocation for `capacity` rows.

    A process that does not `keep` them takes part in the stream's collectives, and returns empty tensors.
    """
    indices = torch.zeros(capacity, dtype=torch.int64)
    rows = torch.zeros(0, 0)
    count = 0
    for batch_indices, batch_rows in stream:
        if not keep:
            continue
        if count == 0:
            rows = batch_rows.new_empty(capacity, batch_rows.shape[1])
        end = count + len(batch_rows)
        indices[count:end] = batch_indices
        rows[count:end] = batch_rows
        count = end
    return indices[:count], rows[:count]


def _refuse_nonfinite(images: Images, indices: Tensor, rows: Tensor) -> None:
    nonfinite = indices[~rows.isfinite().all(1)]
    if len(nonfinite):
        raise UserError(
            f"The features of {images.name(int(nonfinite[0]))} are not finite. Under fp16, use bf16 or float32; "
            "otherwise --weights are damaged."
        )
