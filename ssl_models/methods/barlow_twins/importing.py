"""The files of the original program and of the masked-face one, and the VGGFace2 weights that it starts from."""

from collections.abc import Mapping

from torch import Tensor, nn

from ssl_models.backbones.building import VGGFACE2, BackboneSpec, create_backbone, reverse_colour_order
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.barlow_twins.build import describe
from ssl_models.methods.barlow_twins.config import BarlowTwinsModelConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.nn.projector import projector_widths
from ssl_models.weights.files import ModelMetadata, with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, find_resnet, load_exactly
from ssl_models.weights.start import has_vggface2_classifier

_FACE_SIZES = {2048: 224, 8192: 244}
"""The image size that gives the VGGFace2 form that many features."""


def _read_original(tensors: Mapping[str, Tensor]) -> Imported:
    return _network(tensors, find_resnet(with_prefix(tensors, "backbone.")), Preprocessing.for_size(224))


def _read_faces(tensors: Mapping[str, Tensor]) -> Imported:
    """Its projector starts with a layer that only flattens, so the others' numbers are one higher."""
    ours = {}
    for name, tensor in tensors.items():
        first, layer, kind = [*name.split(".", 2), "", ""][:3]
        ours[f"projector.{int(layer) - 1}.{kind}" if first == "projector" and layer.isdecimal() else name] = tensor
    if (width := ours["projector.0.weight"].shape[1]) not in _FACE_SIZES:
        raise Mismatch(f"its projector takes {width:,} features, and neither 2,048 nor 8,192")
    return _network(ours, BackboneSpec(name=VGGFACE2), Preprocessing.named("masked_faces", _FACE_SIZES[width]))


def _network(tensors: Mapping[str, Tensor], spec: BackboneSpec, preprocessing: Preprocessing) -> Imported:
    backbone, (inputs, *widths) = create_backbone(spec), projector_widths(with_prefix(tensors, "projector."))
    width = inputs if spec.name == VGGFACE2 else backbone.num_features
    model = BarlowTwins(backbone, width, BarlowTwinsModelConfig(projector_widths=tuple(widths)))
    load_exactly(model, tensors)
    return Imported(model, describe(spec, preprocessing))


def _read_bare(tensors: Mapping[str, Tensor]) -> Imported:
    """Nothing in such a file says how it was trained."""
    spec = find_resnet(tensors)
    load_exactly(backbone := create_backbone(spec), tensors)
    description = ModelMetadata(method="", backbone=spec, prefix="backbone.", preprocessing=Preprocessing.for_size(224))
    return Imported(nn.ModuleDict({"backbone": backbone}), description)


def _read_vggface2(tensors: Mapping[str, Tensor]) -> Imported:
    spec = BackboneSpec(name=VGGFACE2)
    load_exactly(backbone := create_backbone(spec), tensors)
    reverse_colour_order(backbone)
    description = ModelMetadata(
        method="VGGFace2's identity labels",
        citation="Cao, Shen, Xie, Parkhi and Zisserman, "
        "VGGFace2: A dataset for recognising faces across pose and age, 2018",
        backbone=spec,
        prefix="backbone.",
        preprocessing=Preprocessing.named("vggface2", 224),
    )
    return Imported(nn.ModuleDict({"backbone": backbone}), description)


def _starts_projector(tensors: Mapping[str, Tensor], layer: int) -> bool:
    first = tensors.get(f"projector.{layer}.weight")
    return "bn.running_var" in tensors and first is not None and first.ndim == 2


READERS = [
    Reader("a checkpoint of the original Barlow Twins program", lambda x: _starts_projector(x, 0), _read_original),
    Reader("a checkpoint of the masked-face Barlow Twins program", lambda x: _starts_projector(x, 1), _read_faces),
    Reader(
        "a bare ResNet in torchvision's form, such as Barlow Twins' resnet50.pth",
        lambda x: "layer1.0.conv1.weight" in x and not has_vggface2_classifier(x),
        _read_bare,
    ),
    Reader("VGGFace2's ResNet-50", has_vggface2_classifier, _read_vggface2),
]
