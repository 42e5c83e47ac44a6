"""Which of a file's tensors are a backbone's, and whether they are all of it and no more."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.errors import UserError

_DERIVED = re.compile(r"(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask)$")
_CLASSIFIER = re.compile(r"(fc|head|head_dist|classifier|last_linear|aux_head|AuxLogits)\.(?!norm|pre_logits)")
_ONLY_FOR_PRETRAINING = re.compile(r"mask_token$|masked_embed$|decoder")
_BACKBONE_PART = re.compile(r"tokens?$|embed$|norm|pool|rel_pos|^(layer|stage)\d")
"""What the top-level parts of backbones are called, and those of heads, queues and teachers are not."""


def best_prefix(wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    """The prefix under which most fits. Of a student and its teacher, the student has the shorter."""
    votes: Counter[str] = Counter({"": 0})
    for name, tensor in tensors.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in wanted and wanted[name[start:]].shape == tensor.shape:
                votes[name[:start]] += tensor.numel()
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def is_derived(name: str) -> bool:
    """Whether a tensor is a counter or an index, which some files store although nothing in it is learned."""
    return bool(_DERIVED.search(name))


def inside_backbone(tensors: Mapping[str, Tensor], backbone: Any, may_hold_heads: bool) -> dict[str, Tensor]:
    """Return the tensors that shape a backbone's features, including those for which `backbone` has no place.

    A classifier does not. With `may_hold_heads`, as for a file that says nothing of itself, neither does a projector,
    a teacher or anything else whose name is foreign to backbones.
    """
    wanted = backbone.state_dict()
    computed = {name for name, _ in backbone.named_buffers()} - wanted.keys()
    classifiers = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else classifiers
    classifier_prefixes = tuple(f"{name}." for name in classifiers if name != "head")

    def is_inside(name: str) -> bool:
        if name in wanted:
            return True
        if name in computed or is_derived(name) or _ONLY_FOR_PRETRAINING.match(name):
            return False
        if _CLASSIFIER.match(name) or name.startswith(classifier_prefixes):
            return False
        part = name.partition(".")[0]
        return not may_hold_heads or hasattr(backbone, part) or bool(_BACKBONE_PART.search(part))

    return {name: tensor for name, tensor in tensors.items() if is_inside(name)}


def refuse_misfit(offered: Mapping[str, Tensor], wanted: Mapping[str, Tensor], location: str, backbone: str) -> None:
    """Refuse weights unless they have exactly the `wanted` names and shapes, and only finite values."""
    missing = [name for name in wanted if name not in offered and not is_derived(name)]
    spare = [name for name in offered if name not in wanted and not is_derived(name)]
    reshaped = [name for name in wanted if name in offered and offered[name].shape != wanted[name].shape]
    problems = []
    if missing:
        problems.append(f"they lack {_some_of(missing)}")
    if spare:
        problems.append(f"it has no place for {_some_of(spare)}")
    if reshaped:
        problems.append(f"the shapes differ in {_some_of(reshaped)}")
    if problems:
        raise UserError(
            f"--weights {location} does not fit --backbone {backbone}: {'; '.join(problems)}. Name the backbone that "
            "the weights came from. In a timm folder, the model_args of config.json can give it other layers."
        )
    refuse_nonfinite(offered, location)


def refuse_nonfinite(tensors: Mapping[str, Tensor], location: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"--weights {location} holds values that are not finite, in {name}. Use other weights.")


def _some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} tensors, such as {names[0]}"


def resized_kernel(kernel: Tensor, side: int) -> Tensor:
    """(O, I, k, k) -> (O, I, side, side): the same filters for images that are scaled by side / k.

    Each weight is shared among the new ones by the area that they have in common, so every filter keeps its sum.
    """
    old_side = kernel.shape[-1]
    fine = kernel.float().repeat_interleave(side, dim=2).repeat_interleave(side, dim=3)
    return F.avg_pool2d(fine, old_side) * (old_side / side) ** 2
