"""Copying starting weights into a network."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from ssl_models.errors import UserError
from ssl_models.nn.backbones import reverse_colour_order
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights.files import backbone_tensors, unwrapped, with_prefix
from ssl_models.weights.start import StartingWeights

log = logging.getLogger(__name__)

_LEAST_MATCH = 0.9


def load_matching(backbone: Any, weights: StartingWeights, pixels: Preprocessing, whole: bool = False) -> None:
    """Copy the tensors that fit, under whichever prefix they lie, and say what did not. With `whole`, all must."""
    own = {name: x for name, x in backbone.state_dict().items() if not name.endswith("num_batches_tracked")}
    tensors = unwrapped(weights.tensors)
    offered = (
        backbone_tensors(tensors, weights.description, weights.location)
        if weights.description
        else with_prefix(tensors, best_prefix(own, tensors))
    )
    if "pos_embed" in offered and "pos_embed" in own:
        offered["pos_embed"] = _fit_positions(offered["pos_embed"], backbone)
    matched = {name: x for name, x in offered.items() if name in own and x.shape == own[name].shape}
    # Left-over layers of the backbone's own stages mean a deeper network; a classifier or projector does not.
    stages = {name.partition(".")[0] for name in own} - {"head"}
    spare = {name: x for name, x in offered.items() if name not in own and name.partition(".")[0] in stages}
    share = _numbers(matched) / (_numbers(own) + _numbers(spare))
    if share < _LEAST_MATCH or (whole and len(matched) < len(own)):
        raise UserError(
            f"--weights {weights.location} does not fit --backbone {backbone.pretrained_cfg['architecture']}: "
            f"{len(matched)} of {len(own)} tensors match, {share:.0%} of the two networks' numbers. "
            "Name the backbone that the weights came from."
        )
    if bad := next((name for name, x in matched.items() if not x.isfinite().all()), None):
        raise UserError(f"--weights {weights.location} holds values that are not finite, in {bad}. Use other weights.")
    counters = {name: x for name, x in offered.items() if name.endswith("num_batches_tracked")}
    backbone.load_state_dict(matched | counters, strict=False)
    # VGGFace2's BGR order is folded into the first convolution of our own files, and of no others.
    folded = weights.description is not None and weights.description.preprocessing.face_name == "vggface2"
    if folded != (pixels.face_name == "vggface2"):
        reverse_colour_order(backbone)
    if not whole:
        log.info(f"Starting from {weights.location}: {len(matched)} of the backbone's {len(own)} tensors matched.")
    if fresh := [name for name in own if name not in matched]:
        log.warning(f"These start from random values: {', '.join(fresh[:8])}{', ...' if len(fresh) > 8 else ''}")


def _fit_positions(positions: Tensor, vit: Any) -> Tensor:
    """A ViT's position embeddings, resized for another image size."""
    if positions.ndim != 3 or positions.shape == vit.pos_embed.shape or not hasattr(vit, "no_embed_class"):
        return positions
    prefixes = 0 if vit.no_embed_class else vit.num_prefix_tokens
    if math.sqrt(max(positions.shape[1] - prefixes, 0)) % 1:
        return positions
    return resample_abs_pos_embed(positions, vit.patch_embed.grid_size, num_prefix_tokens=prefixes)


def load_if_whole(module: nn.Module, weights: StartingWeights, prefix: str) -> bool:
    """Load a head from one of our runs, if all of it fits."""
    offered, own = with_prefix(weights.tensors, prefix), module.state_dict()
    fits = {name: x.shape for name, x in offered.items()} == {name: x.shape for name, x in own.items()}
    if fits:
        module.load_state_dict(offered)
    return fits


def best_prefix(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    """The prefix under which most fits. Of a student and its teacher, the student has the shorter."""
    votes: Counter[str] = Counter({"": 0})
    for name, tensor in tensors.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in own and own[name[start:]].shape == tensor.shape:
                votes[name[:start]] += tensor.numel()
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _numbers(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())
