"""The network that is scored or used: with the preprocessing that its weights know, and fed on the device."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.features import features, prepare_for_pooled_training
from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images, Rows
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.pixels.fixed_mapping import fit_to_flags
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.views.random_views import CentreView
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.evaluation.passes import Measure, Passes
from ssl_models.nn.projector import create_projector, projector_widths
from ssl_models.training import hardware
from ssl_models.training.compiling import compiled_if_wanted
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata, digest, with_prefix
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
    description: ModelMetadata
    config: NetworkConfig
    """With its unset settings filled in."""
    bare_weights: start.StartingWeights | None = None
    """Set, without their tensors, for weights that do not say how to prepare images."""

    def fitted_to(self, images: Images, pixels: PixelsConfig, has_begun: bool = False) -> "Network":
        """Return it with the input that these images need, which it is to learn from. All processes call it."""
        self._require_normalisation(pixels, has_begun)
        is_trained = self.config.weights is not None
        usual = self.description.preprocessing
        return self._taking(fit_to_data(usual, images, pixels, drops_noise=is_trained, has_begun=has_begun))

    def for_embedding(self, images: Images, pixels: PixelsConfig) -> "Network":
        """Return it with an input that the images have no part in. All processes call it."""
        self._require_normalisation(pixels, has_begun=False)
        return self._taking(fit_to_flags(self.description.preprocessing, images, pixels))

    def _require_normalisation(self, pixels: PixelsConfig, has_begun: bool) -> None:
        is_given = self.config.preprocessing is not None or bool(pixels.mean and pixels.std)
        if self.bare_weights is not None and not is_given and not has_begun:
            flags = "--preprocessing imagenet, or --mean and --std"
            start.refuse_unknown_normalisation(self.bare_weights, self.description.backbone, flags)

    def _taking(self, preprocessing: Preprocessing) -> "Network":
        if preprocessing.channels == self.description.preprocessing.channels:
            return replace(self, description=replace(self.description, preprocessing=preprocessing))
        with quietly():
            return open_network(self.config, preprocessing)

    def digest(self, stored: str | None = None) -> str:
        """See `weights.files.digest`."""
        return digest(nn.Sequential(self.backbone, self.projector).state_dict(), self.description, stored)

    def summary(self) -> dict[str, Any]:
        names = ("weights", "backbone", "image_size", "crop", "features")
        values = self.description.preprocessing.to_json().get("values")
        return {name: getattr(self.config, name) for name in names} | ({"values": values} if values else {})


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
    resolved = start.resolved(config, spec, weights)
    return Network(
        backbone=backbone,
        width=width,
        projector=_projector(weights, width) if config.features == "projector" else nn.Identity(),
        description=ModelMetadata(method="", backbone=spec, prefix="backbone.", preprocessing=preprocessing),
        config=replace(resolved, image_size=preprocessing.image_size, crop=preprocessing.crop),
        bare_weights=replace(weights, tensors={}) if weights and weights.preprocessing is None else None,
    )


def _preprocessing(config: NetworkConfig, weights: start.StartingWeights | None) -> Preprocessing:
    known = weights.preprocessing if weights else None
    size = config.image_size or (known.image_size if known else _DEFAULT_SIZE)
    if known is not None and config.preprocessing is None:
        return replace(known, image_size=size).with_crop(config.crop)
    crop = config.crop or (known.crop if known else None)
    return Preprocessing.named(config.preprocessing or "imagenet", size).with_crop(crop)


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
    """All processes call its methods together, and `fit_to` or `use` first. `batch_size` is that of all of them."""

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
        self.use(self.network.fitted_to(images, self._data.pixels))

    def use(self, network: Network) -> None:
        """Take the network with its final preprocessing."""
        self.network = network
        accelerator, data, preprocessing = self._accelerator, self._data, network.description.preprocessing
        whole = nn.Sequential(network.backbone, network.projector)
        whole.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._pooled = compiled_if_wanted(whole, accelerator)
        self._dense = compiled_if_wanted(lambda images: features(network.backbone, images).map, accelerator)
        self.centre = CentreView(preprocessing).to(self.device)
        self.uncropped = CentreView(preprocessing.with_crop("whole")).to(self.device)
        loading = Loading(
            workers=hardware.count_workers(data.num_workers, accelerator),
            device=self.device,
            autocast=accelerator.autocast,
            broken=BrokenFiles(data.max_broken_share, "It is left out."),
        )
        self.passes = Passes(whole, loading, self._batch_size, data.canvas_for(preprocessing.image_size))

    def decoded(self, images: Images) -> Images:
        return images.read_as(self.network.description.preprocessing.reading)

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

    def stream(self, images: Images, measure: Measure | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """As `Passes.stream`, by default of `features`. Unreadable files are named, and the values are finite."""
        found = False
        for indices, rows in self.passes.stream(self.decoded(images), measure or self.features):
            _refuse_nonfinite(images, indices, rows)
            found = True
            yield indices, rows
        if not found:
            raise self.passes.nothing_readable(images)
        self._report_broken(images, len(images))

    def stream_with_checksums(self, images: Images, part: Rows) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The same for the features of a part of the images, with each one's checksum."""
        for indices, rows, checksums in self.passes.stream_with_checksums(self.decoded(images), self.features, part):
            _refuse_nonfinite(images, indices, rows)
            yield indices, rows, checksums
        self._report_broken(images, len(part))

    def _report_broken(self, images: Images, count: int) -> None:
        self._seen += count
        self.passes.loading.broken.report(max(self._seen, len(images)))

    def collect(self, images: Images, measure: Measure | None = None) -> tuple[Tensor, Tensor]:
        """The indices of the readable images, and their rows."""
        return fill(self.stream(images, measure), len(images))


def _refuse_nonfinite(images: Images, indices: Tensor, rows: Tensor) -> None:
    bad = indices[~rows.isfinite().all(1)]
    if len(bad):
        raise UserError(
            f"The features of {images.name(int(bad[0]))} are not finite. Under fp16, use bf16 or float32; "
            "otherwise --weights are damaged."
        )


def fill(stream: Iterator[tuple[Tensor, Tensor]], most: int, keep: bool = True) -> tuple[Tensor, Tensor]:
    """All of a stream in one allocation. A process that does not `keep` the rows only takes part."""
    indices, rows, used = torch.zeros(most, dtype=torch.int64), torch.zeros(0, 0), 0
    for part_indices, part in stream:
        if keep:
            rows = rows if used else part.new_empty(most, part.shape[1])
            indices[used : used + len(part)], rows[used : used + len(part)] = part_indices, part
            used += len(part)
    return indices[:used], rows[:used]
