"""The names of a TIFF file's bands, in the XML in which GDAL keeps them."""

from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

GDAL_METADATA = 42112
"""The TIFF tag that holds the XML."""


def read_band_names(page: Any, bands: int) -> tuple[str, ...]:
    """Return a name for each band of a TIFF page, which may be empty, or nothing if no band has one."""
    try:
        root = ElementTree.fromstring(page.tags.valueof(GDAL_METADATA, "<none/>"))
    except (ElementTree.ParseError, TypeError):  # The pixels are of use without the names.
        return ()
    names = {item.get("sample"): unescape(item.text or "") for item in root if item.get("role") == "description"}
    return tuple(names.get(str(index), "") for index in range(bands)) if names else ()


def band_names_tag(names: Sequence[str]) -> tuple[int, str, int, bytes, bool]:
    """Return the tag with these names, as tifffile's `extratags` take it."""
    root = ElementTree.Element("GDALMetadata")
    for index, name in enumerate(names):
        item = ElementTree.SubElement(root, "Item", name="DESCRIPTION", sample=str(index), role="description")
        item.text = escape(name)  # GDAL unescapes an item's text a second time.
    return GDAL_METADATA, "s", 0, ElementTree.tostring(root, encoding="unicode").encode(), True
