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

_LINE_HEIGHT = 20
_MARGIN = 4
_FONT_SIZE = 14
_MAX_NAME_LENGTH = 24
_MAX_LEGEND_CLASSES = 60
_PANEL_WIDTH = 320
_MAX_PANEL_HEIGHT = 2 * _PANEL_WIDTH


def resize_nearest(values: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a (C, h, w) map to a height and width, without making up values between its own."""
    return F.interpolate(values[None], size, mode="nearest-exact")[0]


def overlay(task: Task, image: Image.Image, values: Tensor) -> Image.Image:
    """Draw a map at half opacity over its image, above a legend of the classes that it shows."""
    colours = as_colours(task, resize_nearest(values, (image.height, image.width)))
    blended = Image.blend(image.convert("RGB"), to_pil_image(colours), 0.5)
    return stack_vertically([blended, *legend_rows(task, [values], image.width)])


def comparison(task: Task, image: Tensor, truth: Tensor, predicted: Tensor) -> Image.Image:
    """Draw a (3, H, W) image in 0..1, its label and its predicted map side by side."""
    height = max(1, round(_PANEL_WIDTH * image.shape[1] / image.shape[2]))
    size = (min(height, _MAX_PANEL_HEIGHT), _PANEL_WIDTH)
    panels = [F.interpolate(image[None], size, mode="bilinear", antialias=True)[0].clamp(0, 1)]
    for values in (truth, predicted):
        colours = as_colours(task, resize_nearest(values, size), like=truth)
        panels.append(colours.expand(3, -1, -1))
    return to_pil_image(torch.cat(panels, 2))


def caption(text: str, width: int) -> Image.Image:
    """Draw one line of text."""
    row = _blank_row(width)
    ImageDraw.Draw(row).text((_MARGIN, _MARGIN), printable(text), "black", ImageFont.load_default(_FONT_SIZE))
    return row


def legend_rows(task: Task, maps: Iterable[Tensor], width: int) -> list[Image.Image]:
    """Draw the colour and name of the commonest classes in `maps`. A task without classes has no rows."""
    if not task.has_classes:
        return []
    font = ImageFont.load_default(_FONT_SIZE)
    rows = []
    left = width  # The first entry then begins a row.
    for class_index in _commonest_classes(task, maps):
        name = printable(task.full_legend.classes[class_index].name)[:_MAX_NAME_LENGTH]
        entry_width = _LINE_HEIGHT + round(font.getlength(name)) + 3 * _MARGIN
        if left + entry_width > width:
            rows.append(_blank_row(width))
            left = _MARGIN
        draw = ImageDraw.Draw(rows[-1])
        colour = tuple(task.full_legend.colours[class_index].tolist())
        draw.rectangle((left, _MARGIN, left + _LINE_HEIGHT - _MARGIN, _LINE_HEIGHT), colour, "black")
        draw.text((left + _LINE_HEIGHT, _MARGIN), name, "black", font)
        left += entry_width
    return rows


def stack_vertically(parts: Sequence[Image.Image]) -> Image.Image:
    """Put pictures one below another, on white."""
    width = max(part.width for part in parts)
    height = sum(part.height for part in parts)
    sheet = Image.new("RGB", (width, height), "white")
    top = 0
    for part in parts:
        sheet.paste(part, (0, top))
        top += part.height
    return sheet


def as_jpeg(picture: Image.Image) -> bytes:
    """Encode a picture as a JPEG file that keeps its colours at full resolution."""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92, subsampling=0)
    return content.getvalue()


def _blank_row(width: int) -> Image.Image:
    return Image.new("RGB", (width, _LINE_HEIGHT + _MARGIN), "white")


def _commonest_classes(task: Task, maps: Iterable[Tensor]) -> list[int]:
    """Return the sorted indices of the classes that cover the most pixels."""
    counts = [values[~values.isnan()].long().bincount(minlength=task.classes) for values in maps]
    pixels = torch.stack(counts).sum(0)
    shown = min(int(pixels.count_nonzero()), _MAX_LEGEND_CLASSES)
    return sorted(pixels.argsort(descending=True)[:shown].tolist())
