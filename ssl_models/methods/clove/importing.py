"""The checkpoints of the CLoVE authors' program."""

from collections.abc import Mapping

from torch import Tensor

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import FULLY_DILATED
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.clove.build import CITATION
from ssl_models.methods.clove.config import METHOD, CloveModelConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.weights.files import ModelMetadata, with_prefix
from ssl_models.weights.importing import Imported, Reader, find_resnet, load_exactly

_OUR_PREFIXES = {
    "encoder.": "backbone.",
    "encoder_k.": "teacher_backbone.",
    "projector_k.": "teacher_projector.",
    "self_attn.in_proj_": "predictor.qkv.",
    "self_attn.out_proj.": "predictor.output.",
}
_TELLING_KEYS = ("projector.linear2.weight", "self_attn.in_proj_weight")


def _is_clove_checkpoint(tensors: Mapping[str, Tensor]) -> bool:
    return all(key in tensors and tensors[key].ndim > 1 for key in _TELLING_KEYS)


def _read(tensors: Mapping[str, Tensor]) -> Imported:
    spec = find_resnet(with_prefix(tensors, "encoder."))
    backbone = create_backbone(spec)
    embedding_size, projector_width = tensors["projector.linear2.weight"].shape[:2]
    # No shape shows the number of heads, and no weight depends on it.
    config = CloveModelConfig(projector_width=projector_width, embedding_size=embedding_size, attention_heads=1)
    model = Clove(backbone, backbone.num_features, config)
    load_exactly(model, {_our_name(name): _our_shape(name, tensor) for name, tensor in tensors.items()})

    metadata = ModelMetadata(
        method=METHOD, citation=CITATION, backbone=spec, prefix="backbone.", preprocessing=Preprocessing.for_size(224)
    )
    return Imported(model, metadata, {"resnet50": FULLY_DILATED})


def _our_name(name: str) -> str:
    for their_prefix, our_prefix in _OUR_PREFIXES.items():
        if name.startswith(their_prefix):
            return our_prefix + name.removeprefix(their_prefix)
    return name


def _our_shape(name: str, tensor: Tensor) -> Tensor:
    """Return the tensor as we hold it. Their projector's linear layers are 1x1 convolutions."""
    return tensor.flatten(1) if ".linear" in name and tensor.ndim > 2 else tensor


READERS = [Reader("a checkpoint of the CLoVE authors' program", _is_clove_checkpoint, _read)]
