"""Groups of copies as the parts of an HTML page."""

from collections.abc import Iterator, Sequence

from PIL import Image

from ssl_models.core.page import Figure, Html, element, figure_row, page_names
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.evaluation.duplicates.embedded_images import EmbeddedImages
from ssl_models.evaluation.duplicates.groups import Group
from ssl_models.evaluation.duplicates.image_copies import read_picture

MOST_GROUPS_SHOWN = 200
MOST_ITEMS_SHOWN = 12
_PREVIEW_SIDE = 320


def show_image_groups(groups: Sequence[Group], images: EmbeddedImages) -> Iterator[Html]:
    """Yield a heading and a row of thumbnails for each of the first groups."""
    shown_groups = groups[:MOST_GROUPS_SHOWN]
    names = [name for group in shown_groups for name in group.items]
    titles = dict(zip(names, page_names(names), strict=True))
    for number, group in enumerate(shown_groups, 1):
        yield group_heading(number, group._replace(keep=titles[group.keep]))
        yield figure_row(Figure([_preview(name, images)], titles[name]) for name in group.items[:MOST_ITEMS_SHOWN])


def group_heading(number: int, group: Group) -> Html:
    """Return the heading of a group of images or videos, with a line that says which file to keep."""
    advice = f"Keep {group.keep}."
    if len(group.items) > MOST_ITEMS_SHOWN:
        advice += f" The first {MOST_ITEMS_SHOWN} are shown."
    return element("h2", f"Group {number}: {len(group.items):,} files") + element("p", advice)


def _preview(name: str, images: EmbeddedImages) -> Image.Image | None:
    """Return a small picture of an image, or None if it cannot be read."""
    try:
        return read_picture(images.read(name), _PREVIEW_SIDE).preview()
    except BrokenImage:
        return None
