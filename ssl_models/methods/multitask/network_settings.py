"""From the flags to the specs of the backbone and of the network around it, with their defaults."""

from typing import Any

from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SHORT_NAMES, SWINS
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.architecture import REQUIRED_PART, ArchitectureConfig
from ssl_models.methods.multitask.config import EncoderConfig, MultiTaskConfig
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.weights import start

_SWIN_DROP_PATH = 0.3
_DECODER_PROMPTS = 10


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
    if spec.image_size is not None and size[0] != size[1]:
        raise UserError(f"{spec.name} is built for square images. Give one number as --image-size.")
    return spec


def network_spec(
    config: MultiTaskConfig, backbone: str, tasks: tuple[Task, ...], size: tuple[int, int]
) -> tuple[NetworkSpec, dict[str, Any]]:
    """Return the network's spec for views of a height and width, and the values that `config.network` then has."""
    settings = _network_settings(config.network, backbone)
    drop_path = config.encoder.drop_path
    if drop_path is None:
        trains_a_swin = backbone in SWINS and not config.optimizer.freezes_backbone
        drop_path = _SWIN_DROP_PATH if trains_a_swin else 0.0
    spec = NetworkSpec(
        tasks=tasks,
        image_size=size,
        canvas_size=config.data.canvas_for(max(size)),
        conditional=config.network.architecture != "multi_decoder",
        drop_path=drop_path,
        whole_patches=config.encoder.whole_patches,
        **settings,
    )
    return spec, settings


def _check_swin(config: EncoderConfig, weights: start.StartingWeights | None) -> None:
    refuse_unused(config, "output_stride", "a convolutional --backbone")
    if config.small_stem:
        raise UserError("--small-stem needs a convolutional --backbone. Leave it out.")
    if weights and weights.backbone and weights.backbone.arguments:
        raise UserError(
            f"--weights {weights.location} need timm's model_args {weights.backbone.arguments}, and a multi-task "
            "Swin has only the standard form."
        )


def _network_settings(config: ArchitectureConfig, backbone: str) -> dict[str, Any]:
    """Return the settings that apply, with their defaults, under the names that `NetworkSpec` has too."""
    is_swin = backbone in SWINS
    is_conditional = config.architecture != "multi_decoder"
    width = config.decoder_width or (SWINS[backbone].width if is_swin else NetworkSpec.decoder_width)
    head = config.head or ("transpose" if is_swin else "base")
    settings = {**config.parts(), "decoder_width": width, "head": head}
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
