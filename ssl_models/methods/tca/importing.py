"""The encoders that the TCA authors' program and its fork save. All sizes follow from keys and shapes."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.loading import describe
from ssl_models.methods.tca.spec import USUAL, EncoderSpec
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, load_exactly

log = logging.getLogger(__name__)

_RENAMED = {r"^transformer_encoder\.": "", r"^mlp\.layers\.": "mlp.", r"^(LSTM|GRU)\.": "rnn."}
_TELLING = ("transformer_encoder.layers.0.linear1.weight", "centroids", "LSTM.weight_ih_l0", "GRU.weight_ih_l0")


def _encoders_own(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return with_prefix(tensors, "encoder_q.") or tensors


def with_our_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their convolutions over one frame are our linear layers."""
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor.squeeze(2) if tensor.ndim == 3 else tensor
    return ours


def _read(tensors: Mapping[str, Tensor]) -> Imported:
    theirs = _encoders_own(tensors)
    ours = with_our_names(theirs)
    try:
        sizes = _sizes(ours, "lstm" if "LSTM.weight_ih_l0" in theirs else "gru")
    except KeyError as error:
        raise Mismatch(f"the tensor {error.args[0]} is missing") from None
    except (IndexError, ValueError, ZeroDivisionError):
        raise Mismatch("its tensors' shapes fit no encoder of that program") from None
    spec = EncoderSpec(**{**USUAL[sizes["encoder"]], **sizes, "identity_start": False})
    load_exactly(encoder := create_encoder(spec), ours, allow_spare=False)
    if spec.clusters:
        log.info("No shape shows whether the frames were normalised. They are taken to have been, as by default.")
    return Imported(nn.ModuleDict({"encoder": encoder}), describe(spec))


def _sizes(tensors: Mapping[str, Tensor], recurrent: str) -> dict[str, Any]:
    if "layers.0.linear1.weight" in tensors:
        hidden, width = tensors["layers.0.linear1.weight"].shape
        layers, mlp = sum(name.endswith("linear1.weight") for name in tensors), "mlp.0.weight" in tensors
        return {
            "encoder": "transformer",
            "frame_width": width,
            "feedforward_width": hidden,
            "layers": layers,
            "mlp": mlp,
        }
    if "rnn.weight_ih_l0" in tensors:
        width, hidden = (tensors[f"rnn.weight_{kind}_l0"].shape[1] for kind in ("ih", "hh"))
        layers = sum(name.startswith("rnn.weight_ih") for name in tensors)
        return {"encoder": recurrent, "frame_width": width, "output_width": hidden, "layers": layers}
    clusters, width = tensors["centroids"].shape
    sizes = {"clusters": clusters, "output_width": len(tensors["fc1.weight"])}
    if "conv1.weight" not in tensors:
        return {**sizes, "encoder": "netvlad", "frame_width": width}
    (wide, width), groups = tensors["conv1.weight"].shape, len(tensors["conv2.weight"])
    return {**sizes, "encoder": "nextvlad", "frame_width": width, "groups": groups, "expansion": wide // width}


READERS = [Reader("an encoder of the TCA authors' program", lambda x: bool(_encoders_own(x).keys() & _TELLING), _read)]
