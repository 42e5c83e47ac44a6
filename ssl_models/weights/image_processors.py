"""The settings of a transformers image processor, as a `Preprocessing`. transformers is not imported."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Resampling
from timm.data import constants

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.folders import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, read_json

Settings = Mapping[str, Any]

_COMMON_DEFAULTS: Settings = {
    "do_resize": True,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "default_to_square": True,
    "resample": Resampling.BICUBIC,
}
_TO_PLUS_MINUS_ONE: Settings = {"image_mean": 0.5, "image_std": 0.5}
_CLIP: Settings = {
    "image_mean": constants.OPENAI_CLIP_MEAN,
    "image_std": constants.OPENAI_CLIP_STD,
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
}
_DEFAULTS_BY_CLASS: dict[str, Settings] = {
    "ViT": {**_TO_PLUS_MINUS_ONE, "size": 224, "resample": Resampling.BILINEAR},
    "Beit": {**_TO_PLUS_MINUS_ONE, "size": 224, "crop_size": 224},
    "DeiT": {**_TO_PLUS_MINUS_ONE, "size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {
        **_TO_PLUS_MINUS_ONE,
        "size": {"shortest_edge": 384},
        "default_to_square": False,
        "crop_pct": 224 / 256,
    },
    "Bit": _CLIP,
    "CLIP": _CLIP,
}
"""What each class of processor does where its file says nothing. The file of another class must say all."""
_CLASS_BY_MODEL_TYPE = {"vit": "ViT", "swin": "ViT", "resnet": "ConvNext", "convnext": "ConvNext"}
"""The class of processor to assume for a file that names none. DINOv2 has Bit's."""
_CLASS_ENDING = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_UNSUPPORTED = ("do_flip_channel_order", "rescale_offset", "include_top")
_CONVNEXT_SQUASHES_FROM = 384
"""From this size on, ConvNeXt's processor resizes the whole image to a square, and crops nothing."""


class _Framing(NamedTuple):
    """Which part of an image a processor keeps, and at what size."""

    image_size: int
    crop_share: float
    """The share of a side that the central crop keeps."""
    is_squashed: bool
    """Whether both sides are resized to the same length, whatever the image's shape."""


class _Unsupported(Exception):
    """A processor does what a `Preprocessing` cannot express. The message says what that is."""


def read_preprocessing(folder: Path, config: Settings) -> Preprocessing:
    """Return what the image processor in `folder` does. `config` is the model's."""
    stored = read_json(folder / PROCESSOR_FILE).get("image_processor") or read_json(folder / IMAGE_PROCESSOR_FILE)
    if not stored:
        return _without_processor(folder, config)
    return preprocessing_of(stored, config, folder)


def preprocessing_of(stored: Settings, config: Settings, folder: Path) -> Preprocessing:
    """Return what an image processor with the `stored` settings does. Messages say that it lies in `folder`."""
    try:
        return _from_settings(_with_defaults(stored, config["model_type"]), config)
    except _Unsupported as error:
        raise UserError(
            f"The image processor in {folder} {error}, which cannot be followed. If the network does without that, "
            f"change it in {IMAGE_PROCESSOR_FILE}."
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"The image processor in {folder} is not whole ({error!r}). Save it again.") from None


def _without_processor(folder: Path, config: Settings) -> Preprocessing:
    """Return ImageNet's preprocessing, as the authors of DINOv2, Swin, ResNet and ConvNeXt have it. Refuse a ViT."""
    if config["model_type"] == "vit":
        raise UserError(
            f"{folder} has no {IMAGE_PROCESSOR_FILE}, and some ViTs take pixels in -1..1, others ImageNet's "
            "normalisation. Save the processor that it was trained with beside it: "
            "AutoImageProcessor.from_pretrained(ITS_BASE_MODEL).save_pretrained(FOLDER)."
        )
    return Preprocessing.for_size(_model_size(config))


def _model_size(config: Settings) -> int:
    """Return the image size that the model is used at."""
    if config["model_type"].startswith("dinov2"):
        return 224  # Its config gives the size of its position embeddings instead.
    return _side(config.get("image_size", 224))


def _with_defaults(stored: Settings, model_type: str) -> Settings:
    """Return the stored settings over the defaults of the processor's class, whose name becomes "family"."""
    class_name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    family = _CLASS_ENDING.sub("", class_name) if class_name else _CLASS_BY_MODEL_TYPE.get(model_type, "Bit")
    given = {name: value for name, value in stored.items() if value is not None}
    return {**_COMMON_DEFAULTS, **_DEFAULTS_BY_CLASS.get(family, {}), **given, "family": family}


def _from_settings(settings: Settings, config: Settings) -> Preprocessing:
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise _Unsupported(f"has {name}")
    framing = _framing(settings, config)
    is_cubic = settings["resample"] in (Resampling.BICUBIC, Resampling.LANCZOS)
    mean, std = _mean_and_std(settings)
    return Preprocessing(
        image_size=framing.image_size,
        crop_share=framing.crop_share,
        mean=mean,
        std=std,
        interpolation="bicubic" if is_cubic else "bilinear",
        crop_mode="squash" if framing.is_squashed else "center",
    )


def _framing(settings: Settings, config: Settings) -> _Framing:
    """Return the joint effect of the processor's resizing and its central crop."""
    if not settings["do_resize"]:
        if settings["do_center_crop"]:
            raise _Unsupported("crops images without resizing them")
        return _Framing(_model_size(config), 1, is_squashed=True)  # Images of the model's size stay as they are.
    resized = _resizing(settings)
    if not settings["do_center_crop"]:
        return resized
    crop = _side(settings["crop_size"])
    if crop > resized.image_size:
        raise _Unsupported(f"pads images of {resized.image_size} pixels to {crop}")
    return _Framing(crop, resized.crop_share * (crop / resized.image_size), resized.is_squashed)


def _resizing(settings: Settings) -> _Framing:
    """Return the effect of the processor's resizing alone."""
    size = settings["size"]
    if isinstance(size, int) and not settings["default_to_square"]:
        size = {"shortest_edge": size}
    shorter_side = size.get("shortest_edge") if isinstance(size, dict) else None
    if shorter_side is None:
        return _Framing(_side(size), 1.0, is_squashed=True)
    if settings["family"] != "ConvNext":
        return _Framing(shorter_side, 1.0, is_squashed=False)
    if shorter_side >= _CONVNEXT_SQUASHES_FROM:
        return _Framing(shorter_side, 1, is_squashed=True)
    return _Framing(shorter_side, min(settings["crop_pct"], 1), is_squashed=False)


def _side(size: Any) -> int:
    """Return the side of a square that is given as a number, a pair, or a "height" and "width"."""
    if isinstance(size, int):
        return size
    if isinstance(size, dict) and "height" not in size:
        raise _Unsupported(f"resizes images to {size}")
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else size
    if height != width:
        raise _Unsupported(f"gives images of {height}x{width} pixels, and not squares")
    return int(height)


def _mean_and_std(settings: Settings) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation for values in 0..1.

    The processor applies its own to values in 0..255 times its factor.
    """
    mean = _for_each_channel(settings["image_mean"] if settings["do_normalize"] else 0)
    std = _for_each_channel(settings["image_std"] if settings["do_normalize"] else 1)
    white = 255 * (settings["rescale_factor"] if settings["do_rescale"] else 1)
    if math.isclose(white, 1):
        return mean, std
    return tuple(value / white for value in mean), tuple(value / white for value in std)


def _for_each_channel(value: Any) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 3 if len(values) == 1 else values
