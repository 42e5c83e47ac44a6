"""The backbone that is scored or embeds images, together with the preprocessing that its weights expect."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.features import prepare_for_pooled_training
from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import DEFAULT_IMAGE_SIZE, Preprocessing
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.fixed_mapping import fit_to_flags
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.nn.projector import create_projector, projector_widths
from ssl_models.weights.files import ModelMetadata, digest, with_prefix
from ssl_models.weights.start import (
    StartingWeights,
    choose_backbone,
    load_matching,
    log_true_colour,
    read_starting_weights,
    refuse_unknown_normalisation,
    resolved,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class BackboneWithPreprocessing:
    """A backbone with its weights loaded, and how images must be prepared for it.

    The preprocessing is final only once `fitted_to` or `for_embedding` has chosen how pixel values are mapped.
    """

    backbone: Any
    width: int
    """The length of the backbone's pooled features."""
    projector: nn.Module
    """The identity, unless the projector's features were asked for."""
    metadata: ModelMetadata
    """The architecture and the preprocessing, as they are stored beside weights."""
    config: NetworkConfig
    """The settings that it was opened with, with the unset ones filled in."""
    bare_weights: StartingWeights | None = None
    """The weights without their tensors, if they do not say how to prepare images. Otherwise None."""

    @property
    def preprocessing(self) -> Preprocessing:
        """How images are read, resized and normalised for the backbone."""
        return self.metadata.preprocessing

    def fitted_to(
        self, images: Images, pixels: PixelsConfig, has_begun: bool = False, stored_digest: str | None = None
    ) -> "BackboneWithPreprocessing":
        """Return the backbone with the preprocessing that suits the `images` which a protocol learns from.

        `has_begun` says that an earlier job is being continued, and `stored_digest` is that of its network. If its
        RGB kernels were spread over all bands, they are so again. All processes must call this.
        """
        if not has_begun:
            self._require_normalisation(pixels)
        is_trained = self.config.weights is not None
        fitted = fit_to_data(self.preprocessing, images, pixels, drops_noise=is_trained, has_begun=has_begun)
        if stored_digest and fitted.values and fitted.values.true_colour:
            spread = self._with_preprocessing(replace(fitted, values=replace(fitted.values, true_colour=())))
            if spread.digest(stored_digest) == stored_digest:
                return spread
        return self._with_preprocessing(fitted)

    def for_embedding(self, images: Images, pixels: PixelsConfig) -> "BackboneWithPreprocessing":
        """Return the backbone with a preprocessing that the flags and the weights decide, and not the images' values.

        All processes must call this.
        """
        self._require_normalisation(pixels)
        return self._with_preprocessing(fit_to_flags(self.preprocessing, images, pixels))

    def digest(self, stored: str | None = None) -> str:
        """Return a digest of the weights and the preprocessing. `weights.files.digest` explains `stored`."""
        tensors = nn.Sequential(self.backbone, self.projector).state_dict()
        return digest(tensors, self.metadata, stored)

    def summary(self) -> dict[str, Any]:
        """Return the settings that tell, in a report, which network was used."""
        names = ("weights", "backbone", "image_size", "crop", "features")
        summary = {name: getattr(self.config, name) for name in names}
        value_mapping = self.preprocessing.to_json().get("values")
        if value_mapping:
            summary["values"] = value_mapping
        return summary

    def _require_normalisation(self, pixels: PixelsConfig) -> None:
        """Refuse to go on if neither the weights nor the flags say how to normalise images."""
        is_given = self.config.preprocessing is not None or bool(pixels.mean and pixels.std)
        if self.bare_weights is not None and not is_given:
            flags = "--preprocessing imagenet, or --mean and --std"
            refuse_unknown_normalisation(self.bare_weights, self.metadata.backbone, flags)

    def _with_preprocessing(self, preprocessing: Preprocessing) -> "BackboneWithPreprocessing":
        if preprocessing.channels == self.preprocessing.channels:
            return replace(self, metadata=replace(self.metadata, preprocessing=preprocessing))
        # Another number of channels needs another first layer, so the backbone is built again.
        with quietly():
            rebuilt = open_backbone_with_preprocessing(self.config, preprocessing)
        if self.config.weights is not None and preprocessing.values and preprocessing.values.true_colour:
            log_true_colour(preprocessing.values)
        return rebuilt


def open_backbone_with_preprocessing(
    config: NetworkConfig, preprocessing: Preprocessing | None = None
) -> BackboneWithPreprocessing:
    """Build the backbone that `config` names, and load its weights.

    Without `preprocessing`, that is taken from the flags and the weights.
    """
    if config.weights is None and config.backbone is None:
        raise UserError("Give --weights: a run's folder, a safetensors file, or a timm name such as resnet50.a1_in1k.")
    weights = None if config.weights is None else read_starting_weights(config.weights)
    preprocessing = preprocessing or _choose_preprocessing(config, weights)

    spec = choose_backbone(config, weights, preprocessing.image_size, dense=False)
    spec = replace(spec, channels=preprocessing.channels)
    backbone = create_backbone(spec)
    width = prepare_for_pooled_training(backbone, preprocessing.image_size)
    if weights is not None:
        load_matching(backbone, weights, preprocessing, whole=True)
    origin = f"from {weights.location}" if weights else "with untrained weights"
    log.info(f"Network: {spec.name} {origin}, at {preprocessing.image_size} pixels.")

    config = resolved(config, spec, weights)
    return BackboneWithPreprocessing(
        backbone=backbone,
        width=width,
        projector=_load_projector(weights, width) if config.features == "projector" else nn.Identity(),
        metadata=ModelMetadata(
            method="",
            backbone=spec,
            prefix="backbone.",
            preprocessing=preprocessing,
            origins=weights.origins("starting weights") if weights else [],
        ),
        config=replace(config, image_size=preprocessing.image_size, crop=preprocessing.crop),
        bare_weights=replace(weights, tensors={}) if weights and weights.preprocessing is None else None,
    )


def _choose_preprocessing(config: NetworkConfig, weights: StartingWeights | None) -> Preprocessing:
    """Return the preprocessing that the weights state, or else ImageNet's, as the flags change it."""
    stated = weights.preprocessing if weights else None
    if stated is None:
        image_size = config.image_size or DEFAULT_IMAGE_SIZE
        return Preprocessing.named(config.preprocessing or "imagenet", image_size).with_crop(config.crop)
    image_size = config.image_size or stated.image_size
    if config.preprocessing is None:
        return replace(stated, image_size=image_size).with_crop(config.crop)
    return Preprocessing.named(config.preprocessing, image_size).with_crop(config.crop or stated.crop)


def _load_projector(weights: StartingWeights | None, backbone_width: int) -> nn.Module:
    """Return the projector that a SimCLR, Barlow Twins or VICReg run stored beside its backbone."""
    tensors: dict[str, Tensor] = with_prefix(weights.tensors, "projector.") if weights else {}
    widths = projector_widths(tensors)
    if not widths:
        raise UserError(
            "--features projector needs the folder of a SimCLR, Barlow Twins or VICReg run as --weights, not its "
            "backbone/."
        )
    if widths[0] != backbone_width:
        raise UserError(
            f"The projector takes {widths[0]:,} features, and this --image-size gives {backbone_width:,}. Leave it out."
        )
    projector = create_projector(widths)
    projector.load_state_dict(tensors)
    return projector
