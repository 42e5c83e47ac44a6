"""Images with a class for each pixel."""

import io
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from ssl_models.config.shared import DataConfig
from ssl_models.data.decode import FORMATS, MAX_PIXELS
from ssl_models.data.images import Images
from ssl_models.data.sources import Source, every_image, open_source
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

MASK_VALUES = 1 << 16
_USUAL_NAMES = ("mask", "segmentation", "annotation", "label", "segmentation_mask", "gt")
_NAME_ENDING = re.compile(r"([_-](mask|label|seg|gt))?\.\w+$")
_ASPECT_TOLERANCE = 0.05


@dataclass(frozen=True)
class MaskedImages:
    images: Images
    masks: Images
    """In the same order."""

    def mask(self, index: int, image_size: tuple[int, int]) -> np.ndarray:
        """(H, W) classes. The image, of that height and width, may have another size but not another shape."""
        name = self.masks.name(index)
        try:
            stored = Image.open(io.BytesIO(self.masks.read(index)), formats=FORMATS)
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            values = np.asarray(ImageOps.exif_transpose(stored))
        except Exception as error:  # Pillow's readers raise many types on damaged input.
            raise UserError(f"The mask {name} cannot be read: {error}. Mend or remove it.") from None
        if stored.format == "JPEG":
            raise UserError(f"The mask {name} is a JPEG, whose compression invents classes. Save the masks as PNG.")
        if values.ndim == 3:
            if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
                raise UserError(f"The mask {name} is in colour. Save each pixel's class as a grey or palette PNG.")
            values = values[..., 0]
        if values.dtype.kind == "f" or values.min() < 0 or int(values.max()) >= MASK_VALUES:
            raise UserError(f"The mask {name} must hold whole numbers from 0 to {MASK_VALUES - 1:,}.")
        scale = max(image_size) / max(values.shape)
        if np.abs(np.multiply(values.shape, scale) - image_size).max() > 1 + _ASPECT_TOLERANCE * min(image_size):
            raise UserError(
                f"The mask {name} is {values.shape[1]}x{values.shape[0]}, which is not the shape of "
                f"{self.images.name(index)}. Check that they belong together, and that neither is turned."
            )
        return values.astype(np.int64)


def open_masked(
    location: str, source: Source, split: str, config: DataConfig, masks: str | None, column: str | None
) -> MaskedImages:
    """The masks lie in `masks`, in a table's `column`, or in a folder beside the images' own."""
    images = source.splits[split]()
    if source.is_table:
        if masks is not None:
            raise UserError(f"{location} is a table, so its masks come from --mask-column. Leave out {masks}.")
        return MaskedImages(images, _from_column(location, split, config, column))
    if column is not None:
        raise UserError(f"--mask-column is {column!r}, but {location} is no table. Give a folder as --masks.")
    if masks is not None:
        found = open_source(masks, config, "--masks")
        return _match(images, found.splits[split]() if split in found.splits else every_image(found), masks)
    folders = [at for at, name in enumerate(images.classes) if name.lower().removesuffix("s") in _USUAL_NAMES]
    if len(folders) != 1:
        raise UserError(f"{location} needs one folder named masks beside its images. Or give --masks and --eval-masks.")
    is_mask = images.labels == folders[0]
    return _match(images.take(np.flatnonzero(~is_mask)), images.take(np.flatnonzero(is_mask)), location)


def _from_column(location: str, split: str, config: DataConfig, column: str | None) -> Images:
    for name in _USUAL_NAMES if column is None else [column]:
        with suppress(UserError):
            return open_source(location, replace(config, image_column=name)).splits[split]()
    wanted = " or ".join(_USUAL_NAMES) if column is None else column
    raise UserError(f"{location} has no column of masks named {wanted}. Name it with --mask-column.")


def _match(images: Images, masks: Images, location: str) -> MaskedImages:
    """By file name without its suffix or, where names repeat, by path."""
    paths = [[_NAME_ENDING.sub("", part.name(at).casefold()) for at in range(len(part))] for part in (images, masks)]
    keys = [[path.rpartition("/")[2] for path in part] for part in paths]
    if any(len(set(part)) < len(part) for part in keys):
        starts = [os.path.commonprefix(part).rfind("/") + 1 for part in paths]  # noqa: RUF071
        keys = [[path[start:] for path in part] for part, start in zip(paths, starts, strict=True)]
    mask_of: dict[str, int] = {}
    for at, key in enumerate(keys[1]):
        if mask_of.setdefault(key, at) != at:
            raise UserError(f"{masks.name(mask_of[key])} and {masks.name(at)} are masks of one image. Keep one.")
    pairs = np.array([(at, mask_of[key]) for at, key in enumerate(keys[0]) if key in mask_of], np.int64)
    if not len(pairs):
        raise UserError(f"No mask in {location} is named like an image. The mask of a.jpg is a.png or a_mask.png.")
    if len(pairs) < len(images):
        log.warning(
            f"{len(images) - len(pairs):,} of {len(images):,} images have no mask in {location}, and are left out."
        )
    return MaskedImages(images.take(pairs[:, 0]), masks.take(pairs[:, 1]))
