"""A picture of what a network would see of a data set."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing, canvas_for
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.settings.pretraining import AugmentationConfig
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.views.random_views import CentreView, RandomViews, two_views

SIDE = 128
_ROWS, _MOST_CHANNELS = 8, 16
_MARK = "Software", "ssl_models"


def check_sheet(file: Path | None) -> None:
    """Before any work: only an earlier sheet may be replaced."""
    if file is not None and file.suffix.lower() != ".png":
        raise UserError(f"--contact-sheet is {file}. Give a name that ends in .png.")
    if file is not None and file.expanduser().exists():
        with suppress(OSError), Image.open(file.expanduser(), formats=["PNG"]) as image:
            if _MARK in image.info.items():
                return
        raise UserError(f"--contact-sheet is {file}, which exists and is no contact sheet. Give another name.")


def draw_sheet(images: Images, preprocessing: Preprocessing, file: Path) -> None:
    """A row for each of a few images: the image, four random views and, unless it is in colour, each channel."""
    chosen = permutation(len(images), Purpose.SUBSET)[:_ROWS].astype(np.int64)
    batch = BatchReader(images.read_as(preprocessing.reading), canvas_for(SIDE), replace=False)[chosen, chosen]
    if isinstance(batch, UserError) or not len(batch):
        return
    pair, centre = two_views(AugmentationConfig(), SIDE, (0.2, 1)), CentreView(preprocessing)
    whole, (views,) = centre(batch), RandomViews([pair * 2], preprocessing)(batch).views
    columns = [centre.standardize.undo(x) for x in (whole, *views.chunk(4))]
    if not preprocessing.is_colour and preprocessing.channels > 1:
        columns += map(centre.standardize.undo, whole[:, :_MOST_CHANNELS].split(1, dim=1))
    grid = make_grid(torch.stack(columns, dim=1).flatten(0, 1), nrow=len(columns), pad_value=1)
    text, content = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(*_MARK)
    to_pil_image(grid).save(content, "PNG", pnginfo=text)
    write_atomically(file.expanduser(), content.getvalue())
