"""The checkpoints of the CLoVE authors' program."""

from collections.abc import Mapping

from torch import Tensor

from ssl_models.backbones.building import FULLY_DILATED, create_backbone
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.clove.build import describe
from ssl_models.methods.clove.config import CloveModelConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import Imported, Reader, find_resnet, load_exactly

_OUR_PREFIXES = {
    "encoder.": "backbone.",
    "encoder_k.": "teacher_backbone.",
    "projector_k.": "teacher_projector.",
    "self_attn.in_proj_": "predictor.qkv.",
    "self_attn.out_proj.": "predictor.output.",
}
_TELLING_KEYS = ("projector.linear2.weight", "self_attn.in_proj_weight")


def _read(tensors: Mapping[str, Tensor]) -> Imported:
    spec = find_resnet(with_prefix(tensors, "encoder."))
    backbone, last = create_backbone(spec), tensors["projector.linear2.weight"]
    # No shape shows the number of heads, and no weight depends on it.
    config = CloveModelConfig(projector_width=last.shape[1], embedding_size=len(last), attention_heads=1)
    model = Clove(backbone, backbone.num_features, config)
    # Their projector's linear layers are 1x1 convolutions.
    load_exactly(
        model, {_our_name(name): x.flatten(1) if ".linear" in name and x.ndim > 2 else x for name, x in tensors.items()}
    )
    return Imported(model, describe(spec, Preprocessing.for_size(224)), {"resnet50": FULLY_DILATED})


def _our_name(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _OUR_PREFIXES.items() if name.startswith(old)), name)


def _matches(tensors: Mapping[str, Tensor]) -> bool:
    return all(key in tensors and tensors[key].ndim > 1 for key in _TELLING_KEYS)


READERS = [Reader("a checkpoint of the CLoVE authors' program", _matches, _read)]
