"""The files of the DINOv2 authors' program: a released backbone, and a run's `teacher_checkpoint.pth`."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone, fit_size
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.dinov2.build import CITATION
from ssl_models.weights.files import TEACHER_PREFIX, ModelMetadata, with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, load_exactly
from ssl_models.weights.loading import ANTIALIAS_POSITIONS
from ssl_models.weights.names import from_dinov2, is_from_dinov2
from ssl_models.weights.transformers_configs import spec_of

Tensors = Mapping[str, Tensor]

_PREFIXES = ("", "backbone.", "teacher.backbone.")
_HEADS_BY_WIDTH = {384: 6, 768: 12, 1024: 16, 1536: 24}
"""The program's four sizes. No shape shows the number of heads."""
_OPTIONAL = {
    (".attn.qkv.bias",): 0.0,
    (".attn.proj.bias",): 0.0,
    (".mlp.fc1.bias", ".mlp.fc2.bias"): 0.0,
    (".ls1.gamma", ".ls2.gamma"): 1.0,
}
"""The tensors that one of its settings leaves out of every block, and the value with which they change nothing."""


def _find_vit(tensors: Tensors) -> Tensors | None:
    candidates = (with_prefix(tensors, prefix) for prefix in _PREFIXES)
    return next(filter(is_from_dinov2, candidates), None)


def _read(tensors: Tensors) -> Imported:
    theirs = _find_vit(tensors)
    assert theirs is not None
    try:
        converted = from_dinov2(theirs)
        spec = _infer(converted, is_gated=any(".mlp.w12." in name for name in theirs))
    except KeyError as error:
        raise Mismatch(f"the tensor {error.args[0]} is missing") from None
    except (IndexError, RuntimeError):
        raise Mismatch("its tensors' shapes fit no ViT of that program") from None
    # As in our own runs, the mask token lies beside the backbone, where a run that starts from these finds it.
    mask_token = nn.ParameterList([converted.pop("mask_token").flatten().float()])
    vit = create_backbone(spec)
    load_exactly(vit, _neutral_values(vit, converted) | converted, allow_spare=False)
    metadata = ModelMetadata(
        method="DINOv2",
        citation=CITATION,
        backbone=spec,
        prefix=TEACHER_PREFIX,
        preprocessing=Preprocessing.for_size(vit.patch_embed.img_size[0]),
        settings={ANTIALIAS_POSITIONS: "reg_token" in converted},  # As the authors have it for their released files.
    )
    return Imported(nn.ModuleDict({"teacher_backbone": vit, "mask_token": mask_token}), metadata)


def _infer(tensors: Tensors, is_gated: bool) -> BackboneSpec:
    """Return the ViT for tensors with timm's names, at the image size of their position embeddings."""
    kernel = tensors["patch_embed.proj.weight"]
    width = kernel.shape[0]
    patch_size = kernel.shape[3]
    if width not in _HEADS_BY_WIDTH:
        raise Mismatch(f"its width, {width}, is none of that program's, so its number of heads is unknown")
    config = {
        "model_type": "dinov2",
        "hidden_size": width,
        "num_hidden_layers": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        "num_attention_heads": _HEADS_BY_WIDTH[width],
        "patch_size": patch_size,
        "use_swiglu_ffn": is_gated,
        "num_register_tokens": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
    }
    patches_across = math.isqrt(tensors["pos_embed"].shape[1])  # Rounding down leaves out the class token's position.
    return fit_size(spec_of(config), patches_across * patch_size)


def _neutral_values(vit: nn.Module, tensors: Tensors) -> dict[str, Tensor]:
    """Return stand-ins for the biases or the LayerScale that a run was set to do without."""
    stand_ins: dict[str, Tensor] = {}
    for endings, value in _OPTIONAL.items():
        if not any(name.endswith(endings) for name in tensors):
            absent = {name: like for name, like in vit.state_dict().items() if name.endswith(endings)}
            stand_ins |= {name: torch.full_like(like, value) for name, like in absent.items()}
    return stand_ins


READERS = [Reader("a checkpoint of the DINOv2 authors' program", lambda tensors: _find_vit(tensors) is not None, _read)]
