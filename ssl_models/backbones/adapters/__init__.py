"""An adapter for each family of networks. `adapt` is the one place that asks which class a backbone is of."""

from timm.models import Eva, SwinTransformer, SwinTransformerV2, VisionTransformer
from torch import nn

from ssl_models.backbones.adapters.convnet import ConvNetBackbone
from ssl_models.backbones.adapters.eva import EvaBackbone
from ssl_models.backbones.adapters.plain import PlainBackbone
from ssl_models.backbones.adapters.swin import SwinBackbone
from ssl_models.backbones.adapters.transformers import TransformersBackbone
from ssl_models.backbones.adapters.vit import HybridVitBackbone, VitBackbone
from ssl_models.backbones.interface import Backbone
from ssl_models.backbones.transformers_network import TransformersNetwork


def adapt(module: nn.Module) -> Backbone:
    """Return a view of `module` as a backbone. That is cheap, and leaves the module as it is."""
    # The ViTs' adapters repeat the forward pass, which a subclass such as the distilled DeiT may have changed.
    if type(module) is VisionTransformer:
        has_convolutional_stem = hasattr(module.patch_embed, "backbone")
        return HybridVitBackbone(module) if has_convolutional_stem else VitBackbone(module)
    if type(module) is Eva:
        return EvaBackbone(module)
    if isinstance(module, SwinTransformer | SwinTransformerV2):
        return SwinBackbone(module)
    if isinstance(module, TransformersNetwork):
        return TransformersBackbone(module)
    if hasattr(module, "forward_features") and hasattr(module, "forward_head"):
        return ConvNetBackbone(module)
    return PlainBackbone(module)
