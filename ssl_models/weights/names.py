"""The names that other libraries and programs give a backbone's tensors.

The public lists of rules lead from timm's names, which are ours, to those of another library.
"""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

Rules = Sequence[tuple[str, str]]
"""Regular expressions with their replacements, which are applied to a name one after another."""

TRANSFORMERS_RESNET_NAMES = [
    (r"^conv1\.", "embedder.embedder.convolution."),
    (r"^bn1\.", "embedder.embedder.normalization."),
    *((rf"^layer{n}\.", f"encoder.stages.{n - 1}.layers.") for n in (1, 2, 3, 4)),
    *((rf"\.conv{n}\.", f".layer.{n - 1}.convolution.") for n in (1, 2, 3)),
    *((rf"\.bn{n}\.", f".layer.{n - 1}.normalization.") for n in (1, 2, 3)),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]
TRANSFORMERS_DINOV2_NAMES = [
    (r"^cls_token", "embeddings.cls_token"),
    (r"^reg_token", "embeddings.register_tokens"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^blocks\.", "encoder.layer."),
    (r"^norm\.", "layernorm."),
    (r"\.attn\.proj", ".attention.output.dense"),
    (r"\.attn\.", ".attention."),
    (r"\.ls(\d)\.gamma", r".layer_scale\1.lambda1"),
]
TRANSFORMERS_VIT_NAMES = [
    *TRANSFORMERS_DINOV2_NAMES,
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"\.mlp\.fc1", ".intermediate.dense"),
    (r"\.mlp\.fc2", ".output.dense"),
]
TORCHVISION_SWIN_NAMES = [
    (r"^patch_embed\.proj", "features.0.0"),
    (r"^patch_embed\.norm", "features.0.2"),
    *((rf"^layers\.{n}\.blocks", f"features.{2 * n + 1}") for n in range(4)),
    *((rf"^layers\.{n}\.downsample", f"features.{2 * n}") for n in range(4)),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.3"),
]
DETECTRON2_NAMES = [
    (r"^(conv1|bn1)\.", r"stem.\1."),
    *((rf"^layer{n}\.", f"res{n + 1}.") for n in (1, 2, 3, 4)),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]
MMDETECTION_DEEP_STEM_NAMES = [(r"^conv1\.", "stem."), (r"^bn1\.", "stem.7.")]

_FROM_DINOV2_NAMES = [
    (r"^blocks\.\d+\.(?=\d+\.)", "blocks."),  # Training groups the blocks in chunks, in which they keep their numbers.
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
    (r"^register_tokens$", "reg_token"),
]
_WRAPPERS = ("module", "_orig_mod")
"""The parts that DDP and torch.compile add to a name."""
_NESTED_STEM = re.compile(r"\bconv1\.([01]\.[01]|2)\.(?=\w+$)")
_NESTED_STEM_MARK = re.compile(r"\bconv1\.1\.0\.weight$")
_FLAT_STEM_INDICES = {"0.0": 0, "0.1": 1, "1.0": 3, "1.1": 4, "2": 6}
"""Where each layer of the nested stem of CLoVE's authors lies in timm's flat one."""


def renamed(tensors: Mapping[str, Tensor], rules: Rules) -> dict[str, Tensor]:
    """Return the tensors under the names that `rules` give them."""
    return {apply_rules(name, rules): tensor for name, tensor in tensors.items()}


def apply_rules(name: str, rules: Rules) -> str:
    """Return the name that `rules` make of `name`."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def unwrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors named without what DDP and torch.compile add, and with timm's flat stem for a nested one."""
    tensors = {_without_wrappers(name): tensor for name, tensor in tensors.items()}
    if not any(_NESTED_STEM_MARK.search(name) for name in tensors):
        return tensors
    return {_NESTED_STEM.sub(_in_flat_stem, name): tensor for name, tensor in tensors.items()}


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _in_flat_stem(nested: re.Match[str]) -> str:
    return f"conv1.{_FLAT_STEM_INDICES[nested[1]]}."


def is_from_dinov2(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether they are a ViT of the DINOv2 authors' program. Other programs' mask tokens have three axes."""
    return {"mask_token", "cls_token", "pos_embed"} <= tensors.keys() and tensors["mask_token"].ndim == 2


def from_dinov2(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a ViT of the DINOv2 authors' program as timm holds it. The mask token stays among the tensors."""
    converted = renamed(tensors, _FROM_DINOV2_NAMES)
    return with_class_position_in_token(converted) if "register_tokens" in tensors else converted


def with_class_position_in_token(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with the class token's position embedding added into the token itself.

    timm's DINOv2 with registers has position embeddings for the patches alone.
    """
    positions = tensors["pos_embed"].float()
    return {**tensors, "cls_token": tensors["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}
