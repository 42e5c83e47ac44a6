"""A check that palette masks agree on which number each colour has."""

import warnings
from contextlib import suppress

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import open_image
from ssl_models.data.images import Images

_PALETTES_COMPARED = 32


def check_palettes(*sets_of_masks: Images) -> None:
    """Refuse masks whose palettes give one colour different numbers, since a pixel's number is taken as its class."""
    first_seen: dict[bytes, tuple[int, str]] = {}
    for masks in sets_of_masks:
        count = min(len(masks), _PALETTES_COMPARED)
        for index in np.unique(np.linspace(0, len(masks) - 1, count).astype(int)):
            for colour, number in _numbers_by_colour(masks, index).items():
                first_number, first_file = first_seen.setdefault(colour, (number, masks.name(index)))
                if first_number != number:
                    raise UserError(
                        f"The colour {tuple(colour)} is number {first_number} in the palette of {first_file}, and "
                        f"{number} in that of {masks.name(index)}, so the classes would differ between files. Save "
                        "each pixel's class number in a grey PNG, or give all masks one palette."
                    )


def _numbers_by_colour(masks: Images, index: int) -> dict[bytes, int]:
    """Return the number of each colour that a mask uses under one number only. It is empty without a palette."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # `read_label` says what is wrong.
        image = open_image(masks.read(index))
        if image.mode == "P":
            palette = bytes(image.getpalette() or ())
            used = np.flatnonzero(image.histogram()).tolist()
            colours = [palette[3 * number : 3 * number + 3] for number in used]
            return {colour: number for colour, number in zip(colours, used, strict=True) if colours.count(colour) == 1}
    return {}
