"""From the flags to the specs of the backbone and of the network around it, with their defaults."""

from dataclasses import replace
from typing import Any

import torch

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SHORT_NAMES, SWINS
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import DEFAULT_IMAGE_SIZE
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.architecture import REQUIRED_PART, ArchitectureConfig
from ssl_models.methods.multitask.config import EncoderConfig, MultiTaskConfig
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.weights import start

_SWIN_DROP_PATH = 0.3
_DECODER_PROMPTS = 10
_FEWEST_PATCHES = 8
"""Along the shorter side of a view. A smaller view is enlarged for a ViT."""


def choose_backbone(
    config: EncoderConfig, weights: start.StartingWeights | None, network: ArchitectureConfig, size: tuple[int, int]
) -> BackboneSpec:
    """Return the spec of the backbone that `config` names, and refuse one that does not suit the other settings."""
    if config.backbone in SWINS:
        _check_swin(config, weights)
        return BackboneSpec(name=config.backbone)
    spec = start.choose_backbone(config, weights, size[0], dense=False)
    parts = network.parts()
    if parts["prompts"] or parts["adapter"] != "none":
        raise UserError(
            f"--architecture {network.architecture} puts prompts or adapters into a Swin, and the backbone is "
            f"{spec.name}. Use --backbone {', '.join(SHORT_NAMES)} or swin_narrow, or the multi-decoder."
        )
    if config.whole_patches and _patch_of_plain_vit(spec):
        # Its positions stay as they were trained, and are resized to each image.
        trained_size = weights.preprocessing.image_size if weights and weights.preprocessing else DEFAULT_IMAGE_SIZE
        return start.choose_backbone(config, weights, trained_size, dense=False)
    if spec.image_size is not None and size[0] != size[1]:
        raise UserError(f"{spec.name} is built for square images. Give one number as --image-size.")
    return spec


def network_spec(
    config: MultiTaskConfig, backbone: BackboneSpec, tasks: tuple[Task, ...], size: tuple[int, int]
) -> tuple[NetworkSpec, dict[str, Any]]:
    """Return the network's spec for views of a height and width, and the values that `config.network` then has."""
    encoder_zoom = _encoder_zoom(config.encoder, backbone, size)
    settings = _network_settings(config.network, backbone.name, is_vit=encoder_zoom is not None)
    drop_path = config.encoder.drop_path
    if drop_path is None:
        trains_a_swin = backbone.name in SWINS and not config.optimizer.freezes_backbone
        drop_path = _SWIN_DROP_PATH if trains_a_swin else 0.0
    spec = NetworkSpec(
        tasks=tasks,
        image_size=size,
        canvas_size=config.data.canvas_for(max(size)),
        conditional=config.network.architecture != "multi_decoder",
        drop_path=drop_path,
        whole_patches=config.encoder.whole_patches,
        encoder_zoom=encoder_zoom,
        **settings,
    )
    return spec, settings


def has_detail_head(config: MultiTaskConfig, backbone: str, weights: start.StartingWeights | None) -> bool:
    """Return whether the network will have the detail head, before the size of its images is known."""
    if config.network.head is not None or backbone in SWINS or not config.encoder.whole_patches:
        return config.network.head == "detail"
    encoder = replace(config.encoder, backbone=backbone)
    return _patch_of_plain_vit(start.choose_backbone(encoder, weights, DEFAULT_IMAGE_SIZE, dense=False)) is not None


def _patch_of_plain_vit(backbone: BackboneSpec) -> int | None:
    """Return the side of the backbone's patches if it is a ViT that takes images of any size, and otherwise None."""
    if backbone.name in SWINS or backbone.image_size is None:
        return None
    with torch.device("meta"):
        view = adapt(create_backbone(backbone))
    return view.patch_size if view.has_block_maps else None


def _encoder_zoom(config: EncoderConfig, backbone: BackboneSpec, size: tuple[int, int]) -> float | None:
    """Return the factor by which a ViT's images are enlarged, or None for another backbone."""
    patch = _patch_of_plain_vit(backbone) if config.whole_patches else None
    if patch is None:
        refuse_unused(config, "encoder_zoom", "a ViT as --backbone")
        return None
    return config.encoder_zoom or max(_FEWEST_PATCHES * patch / min(size), 1.0)


def _check_swin(config: EncoderConfig, weights: start.StartingWeights | None) -> None:
    refuse_unused(config, "output_stride", "a convolutional --backbone")
    if config.small_stem:
        raise UserError("--small-stem needs a convolutional --backbone. Leave it out.")
    if weights and weights.backbone and weights.backbone.arguments:
        raise UserError(
            f"--weights {weights.location} need timm's model_args {weights.backbone.arguments}, and a multi-task "
            "Swin has only the standard form."
        )


def _network_settings(config: ArchitectureConfig, backbone: str, is_vit: bool) -> dict[str, Any]:
    """Return the settings that apply, with their defaults, under the names that `NetworkSpec` has too."""
    is_swin = backbone in SWINS
    is_conditional = config.architecture != "multi_decoder"
    width = config.decoder_width or (SWINS[backbone].width if is_swin else NetworkSpec.decoder_width)
    usual_head = "transpose" if is_swin else "detail" if is_vit else "base"
    settings = {**config.parts(), "decoder_width": width, "head": config.head or usual_head}
    if is_conditional:
        settings["task_statistics"] = config.task_statistics is not False

    defaults = {name: getattr(NetworkSpec, name) for name in REQUIRED_PART}
    defaults["decoder_heads"] = _default_decoder_heads(width)
    defaults["decoder_prompts"] = _DECODER_PROMPTS if is_conditional else 0
    for name, (part, choices) in REQUIRED_PART.items():
        if settings[part] in choices:
            given = getattr(config, name)
            settings[name] = defaults[name] if given is None else given

    heads = settings.get("decoder_heads", ())
    depths = settings.get("decoder_depths", ())
    if len(heads) != len(depths) or any(width % count for count in heads):
        raise UserError(
            f"--decoder-heads is {' '.join(map(str, heads))}. Give one number for each of the {len(depths)} "
            f"stage(s) of --decoder-depths, each of which divides the decoder's width, {width}."
        )
    return settings


def _default_decoder_heads(width: int) -> tuple[int, int]:
    """Return the paper's 6 and 3 or, where those do not divide the width as in Swin-B, heads as wide as Swin-T's."""
    if width % 6 == 0:
        return 6, 3
    return max(width // 16, 1), max(width // 32, 1)
