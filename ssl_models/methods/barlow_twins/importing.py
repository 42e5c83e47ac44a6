"""The files of the original program and of the masked-face one, and the VGGFace2 weights that it starts from."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import VGGFACE2, BackboneSpec
from ssl_models.backbones.stems import reverse_colour_order
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.barlow_twins.build import CITATION
from ssl_models.methods.barlow_twins.config import METHOD, BarlowTwinsModelConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.nn.projector import projector_widths
from ssl_models.weights.files import ModelMetadata, with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, find_resnet, load_exactly
from ssl_models.weights.start import has_vggface2_classifier

_FACE_SIZE_BY_WIDTH = {2048: 224, 8192: 244}
"""The image size that gives the VGGFace2 form that many features."""

_VGGFACE2_CITATION = (
    "Cao, Shen, Xie, Parkhi and Zisserman, VGGFace2: A dataset for recognising faces across pose and age, 2018"
)


def _read_original(tensors: Mapping[str, Tensor]) -> Imported:
    spec = find_resnet(with_prefix(tensors, "backbone."))
    return _read_whole_model(tensors, spec, Preprocessing.for_size(224))


def _read_masked_faces(tensors: Mapping[str, Tensor]) -> Imported:
    renamed = {_without_flatten_layer(name): tensor for name, tensor in tensors.items()}
    width = renamed["projector.0.weight"].shape[1]
    if width not in _FACE_SIZE_BY_WIDTH:
        raise Mismatch(f"its projector takes {width:,} features, and neither 2,048 nor 8,192")
    preprocessing = Preprocessing.named("masked_faces", _FACE_SIZE_BY_WIDTH[width])
    return _read_whole_model(renamed, BackboneSpec(name=VGGFACE2), preprocessing)


def _without_flatten_layer(name: str) -> str:
    """Return our name for a tensor. Their projector starts with a layer that only flattens, so theirs count from 1."""
    module, _, rest = name.partition(".")
    layer, _, kind = rest.partition(".")
    if module == "projector" and layer.isdecimal():
        return f"projector.{int(layer) - 1}.{kind}"
    return name


def _read_whole_model(tensors: Mapping[str, Tensor], spec: BackboneSpec, preprocessing: Preprocessing) -> Imported:
    backbone = create_backbone(spec)
    projector_inputs, *widths = projector_widths(with_prefix(tensors, "projector."))
    width = projector_inputs if spec.name == VGGFACE2 else backbone.num_features
    model = BarlowTwins(backbone, width, BarlowTwinsModelConfig(projector_widths=tuple(widths)))
    load_exactly(model, tensors)
    metadata = ModelMetadata(
        method=METHOD, citation=CITATION, backbone=spec, prefix="backbone.", preprocessing=preprocessing
    )
    return Imported(model, metadata)


def _read_bare_resnet(tensors: Mapping[str, Tensor]) -> Imported:
    spec = find_resnet(tensors)
    backbone = create_backbone(spec)
    load_exactly(backbone, tensors)
    # Nothing in such a file says how it was trained.
    metadata = ModelMetadata(method="", backbone=spec, prefix="backbone.", preprocessing=Preprocessing.for_size(224))
    return Imported(nn.ModuleDict({"backbone": backbone}), metadata)


def _read_vggface2(tensors: Mapping[str, Tensor]) -> Imported:
    spec = BackboneSpec(name=VGGFACE2)
    backbone = create_backbone(spec)
    load_exactly(backbone, tensors)
    reverse_colour_order(backbone)
    metadata = ModelMetadata(
        method="VGGFace2's identity labels",
        citation=_VGGFACE2_CITATION,
        backbone=spec,
        prefix="backbone.",
        preprocessing=Preprocessing.named("vggface2", 224),
    )
    return Imported(nn.ModuleDict({"backbone": backbone}), metadata)


def _is_whole_model(tensors: Mapping[str, Tensor], first_layer: int) -> bool:
    """Return whether it is a Barlow Twins model whose projector has its first matrix at `first_layer`."""
    matrix = tensors.get(f"projector.{first_layer}.weight")
    return "bn.running_var" in tensors and matrix is not None and matrix.ndim == 2


def _is_bare_resnet(tensors: Mapping[str, Tensor]) -> bool:
    return "layer1.0.conv1.weight" in tensors and not has_vggface2_classifier(tensors)


READERS = [
    Reader(
        "a checkpoint of the original Barlow Twins program", partial(_is_whole_model, first_layer=0), _read_original
    ),
    Reader(
        "a checkpoint of the masked-face Barlow Twins program",
        partial(_is_whole_model, first_layer=1),
        _read_masked_faces,
    ),
    Reader(
        "a bare ResNet in torchvision's form, such as Barlow Twins' resnet50.pth", _is_bare_resnet, _read_bare_resnet
    ),
    Reader("VGGFace2's ResNet-50", has_vggface2_classifier, _read_vggface2),
]
