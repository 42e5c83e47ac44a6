"""Importing the encoders that the TCA authors' program and its fork save. All sizes follow from keys and shapes."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.loading import describe_encoder
from ssl_models.methods.tca.spec import DEFAULT_SIZES, EncoderSpec
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, load_exactly

log = logging.getLogger(__name__)

_OUR_PREFIXES = {r"^transformer_encoder\.": "", r"^mlp\.layers\.": "mlp.", r"^(LSTM|GRU)\.": "rnn."}
_TELLTALE_KEYS = ("transformer_encoder.layers.0.linear1.weight", "centroids", "LSTM.weight_ih_l0", "GRU.weight_ih_l0")


def with_our_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return an encoder's tensors under our names. The authors' convolutions over one frame become linear layers."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _OUR_PREFIXES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor.squeeze(2) if tensor.ndim == 3 else tensor
    return renamed


def _encoder_tensors(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return the query encoder of a whole MoCo model, or all tensors if the file holds only an encoder."""
    return with_prefix(tensors, "encoder_q.") or tensors


def _is_tca_checkpoint(tensors: Mapping[str, Tensor]) -> bool:
    return not _encoder_tensors(tensors).keys().isdisjoint(_TELLTALE_KEYS)


def _read(tensors: Mapping[str, Tensor]) -> Imported:
    theirs = _encoder_tensors(tensors)
    ours = with_our_names(theirs)
    try:
        if "layers.0.linear1.weight" in ours:
            sizes = _transformer_sizes(ours)
        elif "rnn.weight_ih_l0" in ours:
            sizes = _recurrent_sizes(ours, "lstm" if "LSTM.weight_ih_l0" in theirs else "gru")
        else:
            sizes = _vlad_sizes(ours)
    except KeyError as error:
        raise Mismatch(f"the tensor {error.args[0]} is missing") from None
    except (IndexError, ValueError, ZeroDivisionError):
        raise Mismatch("its tensors' shapes fit no encoder of that program") from None
    spec = EncoderSpec(**{**DEFAULT_SIZES[sizes["encoder"]], **sizes, "identity_start": False})
    encoder = create_encoder(spec)
    load_exactly(encoder, ours, allow_spare=False)
    if spec.clusters:
        log.info("No shape shows whether the frames were normalised. They are taken to have been, as by default.")
    return Imported(nn.ModuleDict({"encoder": encoder}), describe_encoder(encoder))


def _transformer_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    feedforward_width, frame_width = tensors["layers.0.linear1.weight"].shape
    return {
        "encoder": "transformer",
        "frame_width": frame_width,
        "feedforward_width": feedforward_width,
        "layers": sum(name.endswith("linear1.weight") for name in tensors),
        "mlp": "mlp.0.weight" in tensors,
    }


def _recurrent_sizes(tensors: Mapping[str, Tensor], kind: str) -> dict[str, Any]:
    return {
        "encoder": kind,
        "frame_width": tensors["rnn.weight_ih_l0"].shape[1],
        "output_width": tensors["rnn.weight_hh_l0"].shape[1],
        "layers": sum(name.startswith("rnn.weight_ih") for name in tensors),
    }


def _vlad_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    clusters, centroid_width = tensors["centroids"].shape
    sizes = {"clusters": clusters, "output_width": len(tensors["fc1.weight"])}
    if "conv1.weight" not in tensors:
        return {**sizes, "encoder": "netvlad", "frame_width": centroid_width}
    expanded_width, frame_width = tensors["conv1.weight"].shape
    return {
        **sizes,
        "encoder": "nextvlad",
        "frame_width": frame_width,
        "groups": len(tensors["conv2.weight"]),
        "expansion": expanded_width // frame_width,
    }


READERS = [Reader("an encoder of the TCA authors' program", _is_tca_checkpoint, _read)]
