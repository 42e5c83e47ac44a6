"""A trained video encoder for inference. Imports neither accelerate nor datasets."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.methods.tca.config import METHOD
from ssl_models.methods.tca.encoders import VideoEncoder, create_encoder
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.weights.files import FILE_NAME, Description, with_prefix
from ssl_models.weights.loading import read_own_weights

_CITATION = "Shao, Wen, Zhao and Xue, Temporal Context Aggregation for Video Retrieval with Contrastive Learning, 2021"
_ENCODER = "encoder."


class _EncoderDescription(Description):
    def exported(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Only a checkpoint also holds the key encoder and the bank."""
        return {name: x for name, x in tensors.items() if name.startswith(_ENCODER)}

    def usage(self, folder: Path) -> str:
        return (
            f"The encoder is in {folder / FILE_NAME}. search_videos.py takes it as --weights. To load it:\n\n"
            f"import ssl_models, torch\nencoder = ssl_models.load({str(folder)!r})\n"
            f"vectors = encoder(torch.randn(2, 30, {self.network['frame_width']}), torch.tensor([30, 12]))\n"
        )


def describe(spec: EncoderSpec) -> Description:
    return _EncoderDescription(
        kind="video",
        method=METHOD,
        citation=_CITATION,
        backbone=BackboneSpec(name=spec.encoder),
        prefix=None,
        network=asdict(spec),
    )


def build_encoder(file: Path, tensors: Mapping[str, Tensor], description: Description) -> VideoEncoder:
    try:
        with torch.random.fork_rng(devices=[]):
            encoder = create_encoder(EncoderSpec(**description.network))
        encoder.load_state_dict(with_prefix(tensors, _ENCODER))
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"{file} does not hold the video encoder that it describes: {error}") from None
    return encoder.eval()


def open_encoder(location: str, frame_width: int, features: str | None) -> VideoEncoder:
    """For features of that width and identity."""
    file, tensors, description = read_own_weights(location)
    if description.kind != "video":
        raise UserError(f"--weights is {location}, a network for images. Give a run of train_tca.py, or leave it out.")
    encoder = build_encoder(file, tensors, description)
    if bad := next((name for name, x in encoder.state_dict().items() if not x.isfinite().all()), None):
        raise UserError(f"{file} holds values that are not finite, in {bad}. Use other weights.")
    check_features(f"--weights {location}", encoder.spec.frame_width, encoder.spec.features, frame_width, features)
    return encoder


def check_features(what: str, width: int, identity: str | None, other_width: int, other: str | None) -> None:
    """Features from another backbone or whitening would give wrong scores without any error."""
    if width != other_width:
        raise UserError(f"{what} has frames of {width:,} values, and --data has {other_width:,}.")
    if None not in (identity, other) and identity != other:
        raise UserError(
            f"{what} has features of another backbone or whitening than --data. "
            "Extract into the same store, or into a new one with --like FIRST_STORE."
        )
