"""The ResNets that other libraries can build."""

from dataclasses import dataclass

from ssl_models.backbones.spec import FULLY_DILATED, RESNET_BLOCKS, STOCK_STRIDE, VGGFACE2
from ssl_models.core.errors import UserError
from ssl_models.weights.exports.export import Trained


@dataclass(frozen=True)
class ResNet:
    """The form of a ResNet (He et al. 2016), a ResNeXt or a wide ResNet."""

    depth: int
    groups: int = 1
    """The number of groups in a bottleneck's 3x3 convolution."""
    group_width: int = 64
    """The channels of each of those groups in the first stage."""
    scale: int = 1
    """The factor by which every layer is wider."""
    form_d: bool = False
    """Whether it has a stem of three convolutions, and a pool in each shortcut."""

    @property
    def blocks(self) -> list[int]:
        """The number of blocks in each stage."""
        return RESNET_BLOCKS[self.depth]

    @property
    def bottleneck(self) -> bool:
        """Whether its blocks are bottlenecks, and not basic ones."""
        return self.depth >= 50

    @property
    def stem_width(self) -> int:
        """The channels of the stem's output."""
        return 64 * self.scale

    @property
    def widths(self) -> list[int]:
        """The channels of each stage's output."""
        first_width = 4 * self.stem_width if self.bottleneck else self.stem_width
        return [first_width * 2**stage for stage in range(4)]


RESNETS = {
    **{f"resnet{depth}": ResNet(depth) for depth in RESNET_BLOCKS},
    **{f"resnet{depth}d": ResNet(depth, form_d=True) for depth in RESNET_BLOCKS},
    **{f"wide_resnet{depth}_2": ResNet(depth, group_width=128) for depth in (50, 101)},
    **{
        f"resnext{depth}_{groups}x{width}d": ResNet(depth, groups, width)
        for depth, groups, width in [(50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 64, 4), (152, 32, 8)]
    },
    "resnet50x2": ResNet(50, scale=2),
}


def resnet_form(trained: Trained, consumer: str) -> ResNet:
    """Return the backbone's form, and refuse one that the library `consumer` has no stock ResNet for."""
    spec = trained.metadata.backbone
    if spec.small_stem:
        raise trained.refuse(consumer, "its 3x3 stem (--small-stem) fits no stock ResNet")
    if spec.arguments:
        raise trained.refuse(consumer, f"it was built with timm's model_args {spec.arguments}")
    if spec.name == FULLY_DILATED:
        raise trained.refuse(consumer, "it dilates the first block of its last stage too")
    if spec.name == VGGFACE2:
        raise trained.refuse(consumer, "its strides and pools differ, so it would load there and give wrong features")
    if spec.name not in RESNETS:
        raise trained.refuse(consumer, "this export covers the standard ResNets, ResNeXts and wide ResNets")
    return RESNETS[spec.name]


def refuse_dilation(trained: Trained, consumer: str) -> None:
    """Refuse a dilated ResNet. Call it after every other refusal, so that following its advice leads to an export."""
    spec = trained.metadata.backbone
    if spec.output_stride not in (None, STOCK_STRIDE):
        raise UserError(
            f"This {spec.name} has stride {spec.output_stride}, and {consumer} dilates in another way. "
            "Add --output-stride 32 to export the same weights at the stock stride: "
            f"the map then keeps one in {STOCK_STRIDE // spec.output_stride} of its rows and columns."
        )
