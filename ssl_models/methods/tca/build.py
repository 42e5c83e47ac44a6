"""From the settings of train_tca to its network."""

import logging
from dataclasses import replace

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.optimizer import USUAL_MOMENTUM
from ssl_models.methods.tca.config import TcaConfig, VideoEncoderConfig
from ssl_models.methods.tca.encoders import VideoEncoder, create_encoder
from ssl_models.methods.tca.loading import describe
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.methods.tca.matching import open_encoder
from ssl_models.methods.tca.model import Tca
from ssl_models.methods.tca.pairs.training_data import PairData
from ssl_models.methods.tca.spec import USUAL, EncoderSpec
from ssl_models.video.features.videos import Videos
from ssl_models.weights.files import ModelMetadata, absolute_or_hub_id

log = logging.getLogger(__name__)

_EPOCHS, _LARGEST_BANK, _LEARNING_RATE_AT_WIDTH_1 = 20, 65_536, 0.128


def build_tca(config: TcaConfig, data: PairData) -> tuple[Tca, ModelMetadata, TcaConfig]:
    """The network with its first weights, its description, and `config` with the unset settings filled in."""
    encoder, contrast, run = _encoder(config.network, data.reader.videos), config.contrast, config.run
    spec, is_circle = encoder.spec, contrast.loss != "infonce"
    contrast = replace(
        contrast,
        temperature=contrast.temperature or (1.0 if is_circle else 0.07),
        margin=ContrastiveLoss.margin if is_circle and contrast.margin is None else contrast.margin,
        gamma=contrast.gamma or (ContrastiveLoss.gamma if is_circle else None),
        bank_size=contrast.bank_size or min(2 * data.reader.negatives * (run.batch_size or 0), _LARGEST_BANK),
    )
    settings = {name: x for name in ("temperature", "margin", "gamma") if (x := getattr(contrast, name)) is not None}
    model = Tca(
        encoder, ContrastiveLoss(name=contrast.loss, **settings), contrast.bank_size or 0, contrast.key_momentum
    )
    sizes = {name: getattr(spec, name) for name in ("encoder", *USUAL[spec.encoder])}
    momentum = config.optimizer.momentum
    momentum = USUAL_MOMENTUM if config.optimizer.optimizer == "sgd" and momentum is None else momentum
    learning_rate = config.optimizer.learning_rate or _LEARNING_RATE_AT_WIDTH_1 / spec.frame_width
    resolved = replace(
        config,
        network=VideoEncoderConfig(
            weights=config.network.weights and absolute_or_hub_id(config.network.weights), **sizes
        ),
        contrast=contrast,
        optimizer=replace(config.optimizer, momentum=momentum, learning_rate=learning_rate),
        run=replace(run, epochs=run.epochs or (None if run.max_steps else _EPOCHS)),
    )
    return model, describe(spec), resolved


def _encoder(config: VideoEncoderConfig, videos: Videos) -> VideoEncoder:
    if config.weights is None:
        kind = config.encoder or "transformer"
        sizes = USUAL[kind] | config.sizes(kind)
        return create_encoder(EncoderSpec(encoder=kind, frame_width=videos.width, features=videos.identity, **sizes))
    start = open_encoder(config.weights, videos)
    given = {"encoder": config.encoder or start.spec.encoder, **config.sizes(config.encoder or start.spec.encoder)}
    if other := [name for name, value in given.items() if name != "dropout" and value != getattr(start.spec, name)]:
        raise UserError(
            f"--weights {config.weights} has {flag(other[0])} {getattr(start.spec, other[0])}. Leave that out."
        )
    encoder = create_encoder(replace(start.spec, features=videos.identity, **given))
    encoder.load_state_dict(start.state_dict())
    log.info(f"Starting from {config.weights}.")
    return encoder
