"""Which of a file's tensors are a backbone's, and whether they are all of it and no more."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.weights.files import first_nonfinite

_DERIVED = re.compile(r"(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask)$")
_CLASSIFIER = re.compile(r"(fc|head|head_dist|classifier|last_linear|aux_head|AuxLogits)\.(?!norm|pre_logits)")
_ONLY_FOR_PRETRAINING = re.compile(r"mask_token$|masked_embed$|decoder")
_BACKBONE_PART = re.compile(r"tokens?$|embed$|norm|pool|rel_pos|^(layer|stage)\d")
"""What the top-level parts of backbones are called, and those of heads, queues and teachers are not."""


def best_prefix(wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    """Return the prefix under which the most values of `tensors` have a `wanted` name and shape.

    A tie goes to the shorter prefix, which of a student and its teacher is the student's.
    """
    fitting_values: Counter[str] = Counter({"": 0})
    for name, tensor in tensors.items():
        for prefix in _prefixes_of(name):
            rest = name.removeprefix(prefix)
            if rest in wanted and wanted[rest].shape == tensor.shape:
                fitting_values[prefix] += tensor.numel()
    return max(fitting_values, key=lambda prefix: (fitting_values[prefix], -len(prefix)))


def _prefixes_of(name: str) -> list[str]:
    """Return, for "a.b.c", the prefixes "", "a." and "a.b."."""
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]


def is_derived(name: str) -> bool:
    """Return whether a tensor is a counter or an index, which some files store although nothing in it is learned."""
    return bool(_DERIVED.search(name))


def inside_backbone(tensors: Mapping[str, Tensor], backbone: nn.Module, may_hold_heads: bool) -> dict[str, Tensor]:
    """Return the tensors that shape a backbone's features, including those for which `backbone` has no place.

    A classifier does not. With `may_hold_heads`, as for a file that says nothing of itself, neither does a projector,
    a teacher or anything else whose name is foreign to backbones.
    """
    wanted = backbone.state_dict()
    computed_buffers = {name for name, _ in backbone.named_buffers()} - wanted.keys()
    classifier_prefixes = _classifier_prefixes(backbone)

    def is_inside(name: str) -> bool:
        if name in wanted:
            return True
        if name in computed_buffers or is_derived(name) or _ONLY_FOR_PRETRAINING.match(name):
            return False
        if _CLASSIFIER.match(name) or name.startswith(classifier_prefixes):
            return False
        if not may_hold_heads:
            return True
        top_level_part = name.partition(".")[0]
        return hasattr(backbone, top_level_part) or bool(_BACKBONE_PART.search(top_level_part))

    return {name: tensor for name, tensor in tensors.items() if is_inside(name)}


def _classifier_prefixes(backbone: nn.Module) -> tuple[str, ...]:
    """Return the prefixes that timm names for this network's classifier, except "head", which may hold a norm too."""
    names = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    if isinstance(names, str):
        names = (names,)
    return tuple(f"{name}." for name in names if name != "head")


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
    """Refuse weights that hold a NaN or an infinity."""
    name = first_nonfinite(tensors)
    if name is not None:
        raise UserError(f"--weights {location} holds values that are not finite, in {name}. Use other weights.")


def _some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names)} tensors, such as {names[0]}"
