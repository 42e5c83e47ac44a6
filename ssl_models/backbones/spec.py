"""The description of a backbone that is stored with its weights, and the names that it may have."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import timm
from timm.models import model_entrypoint

from ssl_models.backbones.stems import stem_stride
from ssl_models.backbones.swins import NARROW, SHORT_NAMES
from ssl_models.backbones.transformers_network import NAME_PREFIX
from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.lent import MODULE_PREFIX

VGGFACE2 = "vggface2_resnet50"
FULLY_DILATED = "resnet50_16s"
"""CLoVE's authors dilate every block of the last stage. timm leaves out the first."""
DOUBLE_WIDTH = "resnet50x2"

NORM_EPS = "norm_eps"
"""The key, among a spec's arguments, for the epsilon of every LayerNorm. timm has no argument for it."""
STOCK_STRIDE = 32
"""The output stride of a ConvNet that is not dilated."""
RESNET_BLOCKS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
"""The number of blocks in each stage of a ResNet, by its depth."""

_NARROW_VIT = {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2}
_EXTRA_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet10_narrow": (
        "resnet18",
        {"layers": [1, 1, 1, 1], "channels": [32, 128, 128, 256], "stem_type": "deep", "stem_width": 16},
    ),
    "resnext152_32x8d": ("resnext101_32x8d", {"layers": [3, 8, 36, 3]}),
    # timm's 7x7 stem is always 64 wide. Its deep stem gives the blocks 128 inputs, and is then replaced.
    DOUBLE_WIDTH: ("resnet50", {"channels": [128, 256, 512, 1024], "stem_type": "deep", "stem_width": 64}),
    "vit_narrow_patch8": ("vit_tiny_patch16_224", _NARROW_VIT),
    "vit_narrow_patch8_dinov3": ("vit_small_patch16_dinov3", _NARROW_VIT),
    VGGFACE2: ("resnet50", {}),
    FULLY_DILATED: ("resnet50", {"output_stride": 16}),
    **{name: (SHORT_NAMES["swin_t"], form.timm_arguments()) for name, form in NARROW.items()},
}
"""The forms that timm has no name for, each with its nearest architecture and the arguments that differ."""


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """All that is needed to rebuild a backbone. It is stored with the weights."""

    name: str
    """A name that --backbone takes."""
    small_stem: bool = False
    """Whether the first convolution is 3x3 with stride 1, and no max-pool follows it."""
    output_stride: int | None = None
    """Pixels for each cell of the last map, the stem included. None leaves the architecture's own."""
    image_size: int | None = None
    """Set only for an architecture that is built for one size, as a ViT is."""
    arguments: str = ""
    """timm's `model_args` as JSON, such as another pooling, or the description of transformers' network."""
    channels: int = 3

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. `arguments` and `channels` came later, so their defaults stay out of digests."""
        stored = asdict(self)
        if not self.arguments:
            del stored["arguments"]
        if self.channels == 3:
            del stored["channels"]
        return stored

    @property
    def model_args(self) -> dict[str, Any]:
        """`arguments` as a new dictionary."""
        return json.loads(self.arguments or "{}")

    @property
    def is_users_own(self) -> bool:
        """Whether a user's program registered it with timm, so that no other program knows its name."""
        return timm.is_model(self.name) and not model_entrypoint(self.name).__module__.startswith("timm.")

    @property
    def is_module(self) -> bool:
        """Whether it is a module that a call from Python gave."""
        return self.name.startswith(MODULE_PREFIX)

    @property
    def is_from_transformers(self) -> bool:
        """Whether transformers builds it."""
        return self.name.startswith(NAME_PREFIX)

    @property
    def is_built_by_timm(self) -> bool:
        """Whether timm builds it, before any layer is changed."""
        return not self.is_module and not self.is_from_transformers

    @property
    def opens_in_timm(self) -> bool:
        """Whether `timm_arguments` alone build it, with no layer changed afterwards."""
        has_changed_layers = self.small_stem or self.name in (DOUBLE_WIDTH, VGGFACE2, FULLY_DILATED)
        return self.is_built_by_timm and not has_changed_layers

    def timm_arguments(self) -> tuple[str, dict[str, Any]]:
        """Return the architecture and the `model_args` that timm builds, before any change of stem."""
        architecture, form_arguments = _EXTRA_FORMS.get(self.name, (self.name, {}))
        arguments = form_arguments | self.model_args
        arguments.pop(NORM_EPS, None)
        if self.channels != 3:
            arguments["in_chans"] = self.channels
        if self.output_stride is not None:
            stride_with_stock_stem = self.output_stride
            if self.small_stem:
                stride_with_stock_stem *= stem_stride(architecture)
            if stride_with_stock_stem != STOCK_STRIDE:
                arguments["output_stride"] = stride_with_stock_stem
        if self.image_size is not None:
            arguments["img_size"] = self.image_size
        return architecture, arguments


def check_name(name: str) -> None:
    """Refuse a --backbone that names no architecture."""
    if name.startswith((MODULE_PREFIX, NAME_PREFIX)):
        return
    if name not in _EXTRA_FORMS and not timm.is_model(name):
        raise UserError(
            f"--backbone is {name!r}, which timm does not know."
            f"{did_you_mean(name, [*_EXTRA_FORMS, *timm.list_models()])} timm.list_models() gives the names. "
            "For a network of your own, give the module to ssl_models.train, or register it with "
            "timm.models.register_model."
        )
    if "." in name:
        raise UserError(
            f"--backbone is {name!r}, which names trained weights. Use --weights {name} to start from them, "
            f"or --backbone {name.partition('.')[0]} to start from random ones."
        )
