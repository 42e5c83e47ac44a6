"""Pictures to look at: predictions laid over their image, captions, and a legend of the classes."""

import io
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.core.console import printable
from ssl_models.dense.scores.maps import as_colours
from ssl_models.dense.tasks import Task

_LINE, _MARGIN, _FONT_SIZE = 20, 4, 14
_LONGEST_NAME, _MOST_IN_LEGEND = 24, 60
_TILE_WIDTH = 320


def resized(values: Tensor, size: tuple[int, int]) -> Tensor:
    """A map (C, h, w), with no value that it did not have."""
    return F.interpolate(values[None], size, mode="nearest-exact")[0]


def overlay(task: Task, image: Image.Image, values: Tensor) -> Image.Image:
    """The map at half opacity over its image, above a legend of the classes that it shows."""
    colours = to_pil_image(as_colours(task, resized(values, (image.height, image.width))))
    return stacked([Image.blend(image.convert("RGB"), colours, 0.5), *legend(task, [values], image.width)])


def comparison(task: Task, image: Tensor, truth: Tensor, predicted: Tensor) -> Image.Image:
    """The three side by side. `image` is (3, H, W) in 0..1."""
    size = min(max(1, round(_TILE_WIDTH * image.shape[1] / image.shape[2])), 2 * _TILE_WIDTH), _TILE_WIDTH
    photo = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0].clamp(0, 1)
    maps = (as_colours(task, resized(x, size), like=truth).expand(3, -1, -1) for x in (truth, predicted))
    return to_pil_image(torch.cat([photo, *maps], 2))


def caption(text: str, width: int) -> Image.Image:
    line = Image.new("RGB", (width, _LINE + _MARGIN), "white")
    ImageDraw.Draw(line).text((_MARGIN, _MARGIN), printable(text), "black", ImageFont.load_default(_FONT_SIZE))
    return line


def legend(task: Task, maps: Iterable[Tensor], width: int) -> list[Image.Image]:
    """Rows with the colour and name of the commonest classes in `maps`. Other kinds of task have none."""
    if not task.has_classes:
        return []
    pixels = torch.stack([x[~x.isnan()].long().bincount(minlength=task.classes) for x in maps]).sum(0)
    shown = sorted(pixels.argsort(descending=True)[: min(int(pixels.count_nonzero()), _MOST_IN_LEGEND)].tolist())
    font, rows, left = ImageFont.load_default(_FONT_SIZE), [], width
    for at in shown:
        name = printable(task.full_legend.classes[at].name)[:_LONGEST_NAME]
        if left + (length := _LINE + round(font.getlength(name)) + 3 * _MARGIN) > width:
            rows.append(Image.new("RGB", (width, _LINE + _MARGIN), "white"))
            left = _MARGIN
        draw = ImageDraw.Draw(rows[-1])
        colour = tuple(task.full_legend.colours[at].tolist())
        draw.rectangle((left, _MARGIN, left + _LINE - _MARGIN, _LINE), colour, "black")
        draw.text((left + _LINE, _MARGIN), name, "black", font)
        left += length
    return rows


def stacked(parts: Sequence[Image.Image]) -> Image.Image:
    whole, top = Image.new("RGB", (max(x.width for x in parts), sum(x.height for x in parts)), "white"), 0
    for part in parts:
        whole.paste(part, (0, top))
        top += part.height
    return whole


def as_jpeg(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92, subsampling=0)
    return content.getvalue()
