"""Labels from a file beside each image: `a.json` or `a.cls` beside `a.jpg`, as in an unpacked WebDataset."""

import logging
from collections.abc import Sequence

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.records import is_scalar, parse_json
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.index import Texts, texts
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.stores import Store

log = logging.getLogger(__name__)

_SAMPLED_SIDECARS = 16


def sidecar_labels(listing: Listing, image_paths: Sequence[str], label_column: str | None) -> Texts | None:
    """Return each image's label, or None if a sample of the files beside them holds no labels."""
    row_by_stem = {
        path.rpartition(".")[0]: row for row, path in enumerate(listing.paths) if suffix(path) in ("json", "cls")
    }
    if not row_by_stem:
        return None
    sidecar_of_image = [row_by_stem.get(path.rpartition(".")[0]) for path in image_paths]
    sidecars = [row for row in sidecar_of_image if row is not None]
    keys = LABEL_NAMES if label_column is None else (label_column,)

    sample = sidecars[:: len(sidecars) // _SAMPLED_SIDECARS + 1]
    if not any(_read_label(listing.store, row, keys) for row in sample):
        return None
    log.info(f"The labels are those of the files beside the images, such as {listing.store.name(sidecars[0])}.")
    return texts("" if row is None else _read_label(listing.store, row, keys) for row in sidecar_of_image)


def read_side_file(store: Store, row: int) -> bytes:
    """Return the bytes of a file that describes images. Unlike a broken image, it cannot just be skipped."""
    try:
        return store.read(row)
    except BrokenImage as error:
        raise UserError(f"{store.name(row)} cannot be read: {error}. Fix it, or leave it out with --exclude.") from None


def _read_label(store: Store, row: int, keys: Sequence[str]) -> str:
    """Return the text of a .cls file, or the first of `keys` that a JSON file has. Return "" if there is no label."""
    name = store.name(row)
    text = decode_text(read_side_file(store, row), "surrogateescape")
    if suffix(name) == "cls" or not text.strip():
        return text.strip()
    record = parse_json(text, name)
    if not isinstance(record, dict):
        return ""
    return next((str(record[key]) for key in keys if is_scalar(record.get(key))), "")
