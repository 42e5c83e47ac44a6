"""Backbones by name, from timm."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import timm
import torch
from timm.models import model_entrypoint
from torch import nn

from ssl_models.backbones.swins import NARROW, SHORT_NAMES
from ssl_models.core.errors import UserError, did_you_mean

VGGFACE2 = "vggface2_resnet50"
FULLY_DILATED = "resnet50_16s"
"""CLoVE's authors dilate every block of the last stage. timm leaves out the first."""

# Forms that timm has no name for: its nearest architecture, and the arguments that make the difference.
_EXTRA_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet10_narrow": (
        "resnet18",
        {"layers": [1, 1, 1, 1], "channels": [32, 128, 128, 256], "stem_type": "deep", "stem_width": 16},
    ),
    "resnext152_32x8d": ("resnext101_32x8d", {"layers": [3, 8, 36, 3]}),
    # timm's 7x7 stem is always 64 wide. Its deep stem gives the blocks 128 inputs, and is then replaced.
    "resnet50x2": ("resnet50", {"channels": [128, 256, 512, 1024], "stem_type": "deep", "stem_width": 64}),
    "vit_narrow_patch8": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2}),
    "vit_narrow_patch8_dinov3": (
        "vit_small_patch16_dinov3",
        {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2},
    ),
    VGGFACE2: ("resnet50", {}),
    FULLY_DILATED: ("resnet50", {"output_stride": 16}),
    **{
        name: (SHORT_NAMES["swin_t"], {"embed_dim": x.width, "depths": list(x.depths), "num_heads": list(x.heads)})
        for name, x in NARROW.items()
    },
}
NORM_EPS = "norm_eps"
"""Among a spec's arguments, the epsilon of every LayerNorm. timm has no argument for it."""
RESNET_BLOCKS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
"""In each stage, by depth."""
DENSE_CELLS = 5
"""A narrower map leaves a dense loss too few cells to tell apart."""


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """All that is needed to rebuild a backbone. Stored with its weights."""

    name: str
    small_stem: bool = False
    output_stride: int | None = None
    """Pixels for each cell of the last map, the stem included; None leaves the architecture's own."""
    image_size: int | None = None
    """Only for an architecture that is built for one size, as a ViT is."""
    arguments: str = ""
    """timm's `model_args` as JSON, such as another activation or pooling."""
    channels: int = 3

    def to_json(self) -> dict[str, Any]:
        """Without the later fields that have their defaults."""
        return {name: x for name, x in asdict(self).items() if (name, x) not in (("arguments", ""), ("channels", 3))}

    @property
    def is_users_own(self) -> bool:
        """Whether a user's program registered it with timm, so that no other program knows its name."""
        return timm.is_model(self.name) and not model_entrypoint(self.name).__module__.startswith("timm.")

    @property
    def opens_in_timm(self) -> bool:
        return not self.small_stem and self.name not in ("resnet50x2", VGGFACE2, FULLY_DILATED)

    def timm_arguments(self) -> tuple[str, dict[str, Any]]:
        """The architecture and `model_args` that timm builds, before any change of stem."""
        architecture, arguments = _EXTRA_FORMS.get(self.name, (self.name, {}))
        arguments = {**arguments, **json.loads(self.arguments or "{}")}
        arguments.pop(NORM_EPS, None)
        arguments |= {} if self.channels == 3 else {"in_chans": self.channels}
        if self.output_stride is not None:
            stride = self.output_stride * (_stem_stride(architecture) if self.small_stem else 1)
            arguments = arguments if stride == 32 else {**arguments, "output_stride": stride}
        return architecture, arguments if self.image_size is None else {**arguments, "img_size": self.image_size}


def check_name(name: str) -> None:
    if name not in _EXTRA_FORMS and not timm.is_model(name):
        raise UserError(
            f"--backbone is {name!r}, which timm does not know."
            f"{did_you_mean(name, [*_EXTRA_FORMS, *timm.list_models()])} timm.list_models() gives the names. "
            "A network of your own must first be registered, with timm.models.register_model."
        )
    if "." in name:
        raise UserError(
            f"--backbone is {name!r}, which names trained weights. Use --weights {name} to start from them, "
            f"or --backbone {name.partition('.')[0]} to start from random ones."
        )


def create_backbone(spec: BackboneSpec, drop_path: float = 0.0) -> Any:
    """A timm model without a classifier, with fresh weights."""
    check_name(spec.name)
    architecture, arguments = spec.timm_arguments()
    try:
        backbone = timm.create_model(architecture, num_classes=0, drop_path_rate=drop_path or None, **arguments)
    except (AssertionError, TypeError, KeyError, ValueError, ZeroDivisionError, RuntimeError) as error:
        if spec.arguments and "output_stride" not in arguments:
            raise UserError(f"timm cannot build {spec.name} with the model_args {spec.arguments}: {error}") from error
        if "drop_path" in str(error):
            raise UserError(f"--drop-path is {drop_path}, which {spec.name} does not offer. Leave it out.") from error
        if "output_stride" not in arguments:
            if spec.image_size is None:
                raise
            raise UserError(f"--image-size is {spec.image_size}, for which timm cannot build {spec.name}.") from error
        raise UserError(
            f"--output-stride is {spec.output_stride}, which timm cannot give {spec.name}. Leave it unset. "
            "ResNets and ConvNeXts take 32, 16 or 8, and with --small-stem 8, 4 or 2."
        ) from error
    backbone.form_name = spec.name
    backbone.input_channels = spec.channels
    backbone.has_small_stem = spec.small_stem
    if eps := json.loads(spec.arguments or "{}").get(NORM_EPS):
        for norm in (part for part in backbone.modules() if isinstance(part, nn.LayerNorm)):
            norm.eps = eps
    if spec.name == FULLY_DILATED:
        opening = backbone.layer4[0].conv2
        opening.dilation = opening.padding = backbone.layer4[1].conv2.dilation
    if spec.name == "resnet50x2":
        backbone.conv1 = _convolution(spec.channels, 128, kernel_size=7, stride=2, bias=False)
    if spec.name == VGGFACE2:
        _give_vggface2_form(backbone)
    if spec.small_stem:
        name, first = first_convolution(backbone)
        backbone.set_submodule(
            name, _convolution(spec.channels, first.out_channels, 3, stride=1, bias=first.bias is not None)
        )
        if hasattr(backbone, "maxpool"):
            backbone.maxpool = nn.Identity()
    return backbone


def name_of(backbone: Any) -> str:
    """As --backbone has it."""
    timm_name = getattr(backbone, "pretrained_cfg", {}).get("architecture")
    return str(getattr(backbone, "form_name", None) or timm_name or type(backbone).__name__)


def channels_of(backbone: Any) -> int:
    return getattr(backbone, "input_channels", 3)


def has_small_stem(backbone: Any) -> bool:
    return getattr(backbone, "has_small_stem", False)


def _give_vggface2_form(resnet: Any) -> None:
    """The ResNet-50 of Cao et al. 2018. It has torchvision's keys and shapes, but gives other features."""
    resnet.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
    for stage in (resnet.layer2, resnet.layer3, resnet.layer4):
        stage[0].conv1.stride, stage[0].conv2.stride = stage[0].conv2.stride, (1, 1)
    resnet.global_pool = nn.Sequential(nn.AvgPool2d(7, stride=1), nn.Flatten())


def reverse_colour_order(backbone: nn.Module) -> None:
    """Afterwards it gives for RGB what it gave for BGR."""
    kernel = first_convolution(backbone)[1].weight.data
    kernel.copy_(kernel.flip(1))


def choose_channels(backbone: Any, chosen: Sequence[int], channels: int) -> None:
    """Afterwards it takes that many channels, and gives what it gave for the `chosen` three as RGB."""
    first = first_convolution(backbone)[1]
    kernel = first.weight.new_zeros(len(first.weight), channels, *first.kernel_size)
    first.weight.data = kernel.index_add(1, torch.tensor(chosen), first.weight.data)
    first.in_channels = backbone.input_channels = channels


def fit_size(spec: BackboneSpec, image_size: int) -> BackboneSpec:
    """`spec` with the size, if its architecture is built for one."""
    check_name(spec.name)
    known = timm.get_pretrained_cfg(spec.timm_arguments()[0])
    return replace(spec, image_size=image_size if known and known.fixed_input_size else None)


def fit_stride(spec: BackboneSpec, image_size: int, cells: int = DENSE_CELLS) -> BackboneSpec:
    """`spec` with the largest stride that leaves a map `cells` wide, or else the lowest that the backbone offers."""
    check_name(spec.name)
    best = spec
    for stride in (32, 16, 8):
        stride //= _stem_stride(spec.timm_arguments()[0]) if spec.small_stem else 1
        candidate = replace(spec, output_stride=stride)
        if not _has_stride(candidate):
            break
        best = candidate
        if image_size >= cells * stride:
            break
    return best


def _has_stride(spec: BackboneSpec) -> bool:
    # Some timm models accept an output stride and ignore it, so it is measured.
    try:
        with torch.device("meta"):
            return bool(
                256 // create_backbone(spec).eval().forward_features(torch.empty(1, spec.channels, 256, 256)).shape[-1]
                == spec.output_stride
            )
    except (UserError, RuntimeError, AssertionError, AttributeError):
        return False


def check_stride(spec: BackboneSpec) -> None:
    """Refuse a stride that the built backbone would not really have."""
    with torch.device("meta"):
        create_backbone(spec)
    if not _has_stride(spec):
        raise UserError(f"--output-stride is {spec.output_stride}, which {spec.name} does not offer. Leave it unset.")


def _convolution(channels: int, width: int, kernel_size: int, stride: int, bias: bool) -> nn.Conv2d:
    convolution = nn.Conv2d(channels, width, kernel_size, stride, padding=kernel_size // 2, bias=bias)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


def first_convolution(backbone: nn.Module) -> tuple[str, nn.Conv2d]:
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Conv2d) and module.in_channels == channels_of(backbone):
            return name, module
    raise UserError("--small-stem needs a backbone that starts with a convolution. Leave it out.")


def _stem_stride(architecture: str) -> int:
    """The downsampling that a small stem removes."""
    with torch.device("meta"):
        backbone = timm.create_model(architecture, num_classes=0)
    return first_convolution(backbone)[1].stride[0] * (2 if hasattr(backbone, "maxpool") else 1)
