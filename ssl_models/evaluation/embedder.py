"""The network that is scored or used: with the preprocessing that its weights know, and fed on the device."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.data import DataConfig
from ssl_models.config.pixels import PixelsConfig
from ssl_models.console import quietly
from ssl_models.data.batches import ImageBatch
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.images import Images, Rows
from ssl_models.data.loader import Loading
from ssl_models.data.value_survey import fit_to_data
from ssl_models.data.views import CentreView
from ssl_models.errors import UserError
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.evaluation.passes import Measure, Passes
from ssl_models.nn.backbones import create_backbone
from ssl_models.nn.features import features, prepare_for_pooled_training
from ssl_models.nn.projector import create_projector, projector_widths
from ssl_models.preprocessing import Preprocessing
from ssl_models.training import hardware
from ssl_models.training.compiling import compiled_if_wanted
from ssl_models.weights import start
from ssl_models.weights.files import Description, digest, with_prefix
from ssl_models.weights.start import load_matching

log = logging.getLogger(__name__)

_DEFAULT_SIZE = 224
DEFAULT_BATCH = 128


@dataclass(frozen=True, kw_only=True)
class Network:
    backbone: Any
    width: int
    """Of the backbone's pooled features."""
    projector: nn.Module
    """The identity, unless the projector's features were asked for."""
    description: Description
    config: NetworkConfig
    """With its unset settings filled in."""

    def fitted_to(self, images: Images, pixels: PixelsConfig) -> "Network":
        """Itself, or for data that need another input, the same weights with that. All processes call it."""
        usual, is_trained = self.description.preprocessing, self.config.weights is not None
        fitted = fit_to_data(usual, images, pixels, drops_noise=is_trained)
        if fitted.channels == usual.channels:
            return replace(self, description=replace(self.description, preprocessing=fitted))
        with quietly():
            return open_network(self.config, fitted)

    def digest(self, stored: str | None = None) -> str:
        """See `weights.files.digest`."""
        return digest(nn.Sequential(self.backbone, self.projector).state_dict(), self.description, stored)

    def summary(self) -> dict[str, Any]:
        own, values = self.config, self.description.preprocessing.to_json().get("values")
        named = {name: getattr(own, name) for name in ("weights", "backbone", "image_size", "features")}
        return named | ({"values": values} if values else {})


def open_network(config: NetworkConfig, preprocessing: Preprocessing | None = None) -> Network:
    if config.weights is None and config.backbone is None:
        raise UserError("Give --weights: a run's folder, a safetensors file, or a timm name such as resnet50.a1_in1k.")
    weights = None if config.weights is None else start.read_starting_weights(config.weights)
    preprocessing = preprocessing or _preprocessing(config, weights)
    spec = start.choose_backbone(config, weights, preprocessing.image_size, dense=False)
    spec = replace(spec, channels=preprocessing.channels)
    backbone = create_backbone(spec)
    width = prepare_for_pooled_training(backbone, preprocessing.image_size)
    if weights is not None:
        load_matching(backbone, weights, preprocessing, whole=True)
    log.info(
        f"Network: {spec.name} {f'from {weights.location}' if weights else 'with untrained weights'}, "
        f"at {preprocessing.image_size} pixels."
    )
    return Network(
        backbone=backbone,
        width=width,
        projector=_projector(weights, width) if config.features == "projector" else nn.Identity(),
        description=Description(method="", backbone=spec, prefix="backbone.", preprocessing=preprocessing),
        config=replace(start.resolved(config, spec, weights), image_size=preprocessing.image_size),
    )


def _preprocessing(config: NetworkConfig, weights: start.StartingWeights | None) -> Preprocessing:
    known = weights.preprocessing if weights else None
    size = config.image_size or (known.image_size if known else _DEFAULT_SIZE)
    if known is not None and config.preprocessing is None:
        return replace(known, image_size=size)
    if weights is not None and config.preprocessing is None:
        log.warning(f"{weights.location} does not say how to prepare images, so ImageNet's way is assumed.")
    return Preprocessing.named(config.preprocessing or "imagenet", size)


def _projector(weights: start.StartingWeights | None, width: int) -> nn.Module:
    tensors: dict[str, Tensor] = with_prefix(weights.tensors, "projector.") if weights else {}
    if not (widths := projector_widths(tensors)):
        raise UserError(
            "--features projector needs the folder of a Barlow Twins or VICReg run as --weights, not its backbone/."
        )
    if widths[0] != width:
        raise UserError(
            f"The projector takes {widths[0]:,} features, and this --image-size gives {width:,}. Leave it out."
        )
    projector = create_projector(widths)
    projector.load_state_dict(tensors)
    return projector


class Embedder:
    """All processes call its methods together, and `fit_to` first. `batch_size` counts the images of all of them."""

    def __init__(self, accelerator: Accelerator, network: Network, data: DataConfig, batch_size: int | None) -> None:
        if batch_size and network.config.eval_batch_size:
            raise UserError("--batch-size and --eval-batch-size both say how many images to embed at once. Keep one.")
        hardware.announce(accelerator)
        self.network, self.device, self._autocast = network, accelerator.device, accelerator.autocast
        self._accelerator, self._data = accelerator, data
        share = batch_size and math.ceil(batch_size / accelerator.num_processes)
        self._batch_size = network.config.eval_batch_size or share or DEFAULT_BATCH
        self._seen = 0

    def fit_to(self, images: Images) -> None:
        """These decide the mapping of values, unless the weights have one."""
        self.network = network = self.network.fitted_to(images, self._data.pixels)
        accelerator, data, preprocessing = self._accelerator, self._data, network.description.preprocessing
        whole = nn.Sequential(network.backbone, network.projector)
        whole.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._pooled = compiled_if_wanted(whole, accelerator)
        self._dense = compiled_if_wanted(lambda images: features(network.backbone, images).map, accelerator)
        self.centre = CentreView(preprocessing).to(self.device)
        self.uncropped = CentreView(replace(preprocessing, crop_mode="squash", crop_share=1)).to(self.device)
        loading = Loading(
            workers=hardware.count_workers(data.num_workers, accelerator),
            device=self.device,
            autocast=accelerator.autocast,
            broken=BrokenFiles(data.max_broken_share, "It is left out."),
        )
        self.passes = Passes(whole, loading, self._batch_size, data.canvas_for(preprocessing.image_size))

    def decoded(self, images: Images) -> Images:
        return images.read_as(self.network.description.preprocessing.values)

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
        for indices, rows in self.passes.stream(self.decoded(images), measure or self.features, part):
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
