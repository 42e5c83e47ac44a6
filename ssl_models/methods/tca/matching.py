"""Checking that a stored encoder, or a second store, fits the features at hand."""

from ssl_models.core.errors import UserError
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.methods.tca.loading import build_encoder
from ssl_models.video.extraction.extractor import has_identity
from ssl_models.video.features.videos import Videos
from ssl_models.weights.loading import read_own_weights


def open_encoder(location: str, videos: Videos) -> VideoEncoder:
    """Load the encoder of `--weights`, which must have been trained on features like those of `videos`."""
    file, tensors, metadata = read_own_weights(location)
    if metadata.kind != "video":
        raise UserError(f"--weights is {location}, a network for images. Give a run of train_tca.py, or leave it out.")
    encoder = build_encoder(file, tensors, metadata)
    for name, tensor in encoder.state_dict().items():
        if not tensor.isfinite().all():
            raise UserError(f"{file} holds values that are not finite, in {name}. Use other weights.")
    check_features(f"--weights {location}", encoder.spec.frame_width, encoder.spec.features, videos)
    return encoder


def check_features(what: str, width: int, identity: str | None, videos: Videos) -> None:
    """Raise `UserError` unless the features of `videos` have this width and identity, which are those of `what`.

    Features from another backbone or whitening would give wrong scores without any error. An identity that is not
    known passes.
    """
    if width != videos.width:
        raise UserError(f"{what} has frames of {width:,} values, and --data has {videos.width:,}.")
    if None in (identity, videos.identity) or identity == videos.identity or has_identity(videos.location, identity):
        return
    raise UserError(
        f"{what} has features of another backbone or whitening than --data. "
        "Extract into the same store, or into a new one with --like FIRST_STORE."
    )
