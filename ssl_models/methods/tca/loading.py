"""Describing a video encoder for its weights file, and rebuilding it. Imports neither accelerate nor datasets."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.methods.tca.config import METHOD
from ssl_models.methods.tca.encoders import VideoEncoder, create_encoder
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.weights.files import FILE_NAME, ModelMetadata, with_prefix

_CITATION = "Shao, Wen, Zhao and Xue, Temporal Context Aggregation for Video Retrieval with Contrastive Learning, 2021"
_ENCODER_PREFIX = "encoder."


class _EncoderMetadata(ModelMetadata):
    def exported(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return the encoder's tensors. Only a checkpoint also holds the key encoder and the bank."""
        return {name: tensor for name, tensor in tensors.items() if name.startswith(_ENCODER_PREFIX)}

    def usage(self, folder: Path) -> str:
        return (
            f"The encoder is in {folder / FILE_NAME}. search_videos.py takes it as --weights. To load it:\n\n"
            f"import ssl_models, torch\nencoder = ssl_models.load({str(folder)!r})\n"
            f"vectors = encoder(torch.randn(2, 30, {self.network['frame_width']}), torch.tensor([30, 12]))\n"
        )


def describe_encoder(encoder: VideoEncoder) -> ModelMetadata:
    """Return the metadata for `Run`, which stores it with the weights so that `ssl_models.load` can rebuild them."""
    return _EncoderMetadata(
        kind="video",
        method=METHOD,
        citation=_CITATION,
        backbone=BackboneSpec(name=encoder.spec.encoder),
        prefix=None,
        network=asdict(encoder.spec),
    )


def build_encoder(file: Path, tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> VideoEncoder:
    """Rebuild the encoder whose `tensors` and `metadata` were read from `file`, in evaluation mode."""
    try:
        with torch.random.fork_rng(devices=[]):  # Loading must not use up the caller's random numbers.
            encoder = create_encoder(EncoderSpec(**metadata.network))
        encoder.load_state_dict(with_prefix(tensors, _ENCODER_PREFIX))
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"{file} does not hold the video encoder that it describes: {error}") from None
    return encoder.eval()
