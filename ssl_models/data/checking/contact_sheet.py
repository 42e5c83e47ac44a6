"""The contact sheet: a picture of what a network would see of a data set."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing, canvas_for
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.settings.pretraining import AugmentationConfig
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.views.centre_view import CentreView
from ssl_models.data.views.random_views import RandomViews
from ssl_models.data.views.specs import two_views

SIDE = 128
"""The side of each picture on the sheet, in pixels."""
_ROWS = 8
_MAX_CHANNELS = 16
_CROP_AREA = (0.2, 1)
_MARK = ("Software", "ssl_models")
"""The key and the value of the text in a PNG file by which a contact sheet is known."""


def check_sheet(file: Path | None) -> None:
    """Refuse a --contact-sheet that is no PNG, or would replace anything but an earlier sheet. Call it before work."""
    if file is None:
        return
    if file.suffix.lower() != ".png":
        raise UserError(f"--contact-sheet is {file}. Give a name that ends in .png.")
    if file.expanduser().exists() and not _is_contact_sheet(file.expanduser()):
        raise UserError(f"--contact-sheet is {file}, which exists and is no contact sheet. Give another name.")


def draw_sheet(images: Images, preprocessing: Preprocessing, file: Path) -> None:
    """Draw a row for each of a few images: the image, four random views and, unless it is in colour, each channel."""
    indices = permutation(len(images), Purpose.SUBSET)[:_ROWS].astype(np.int64)
    reader = BatchReader(images, preprocessing.reading, canvas_for(SIDE), replace=False)
    batch = reader[indices, indices]  # The indices also serve as the random keys.
    if isinstance(batch, UserError) or not len(batch):
        return
    columns = _columns(batch, preprocessing)
    row_by_row = torch.stack(columns, dim=1).flatten(0, 1)
    grid = make_grid(row_by_row, nrow=len(columns), pad_value=1)

    png_text = PngImagePlugin.PngInfo()
    png_text.add_text(*_MARK)
    content = io.BytesIO()
    to_pil_image(grid).save(content, "PNG", pnginfo=png_text)
    write_atomically(file.expanduser(), content.getvalue())


def _is_contact_sheet(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return _MARK in image.info.items()
    except OSError:
        return False


def _columns(batch: ImageBatch, preprocessing: Preprocessing) -> list[Tensor]:
    """Return each column of the sheet as (B, 3, SIDE, SIDE) RGB in 0..1."""
    centre_view = CentreView(preprocessing)
    unchanged = centre_view(batch)
    specs = two_views(AugmentationConfig(), SIDE, _CROP_AREA) * 2
    (random_views,) = RandomViews([specs], preprocessing)(batch).views
    columns = [unchanged, *random_views.chunk(len(specs))]
    if not preprocessing.is_colour and preprocessing.channels > 1:
        columns += unchanged[:, :_MAX_CHANNELS].split(1, dim=1)
    return [centre_view.standardize.undo(column) for column in columns]
