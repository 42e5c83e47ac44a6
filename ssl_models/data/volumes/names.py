"""How volumes and their slices are named in messages and outputs."""

import re

from ssl_models.data.formats.photos import NIFTI_SUFFIXES
from ssl_models.data.images import Images

SERIES_ENDING = "/"
"""A DICOM series is named by its folder, with this after it."""

_VOLUME_ENDINGS = (SERIES_ENDING, *(f".{suffix}" for suffix in NIFTI_SUFFIXES))
_PART_OF_VOLUME = re.compile(r", slice \d+(, tile \d+_\d+)?$")


def slice_name(volume: str, index: int) -> str:
    """Return the name of a volume's slice. They count from 0, in the order of `Cut`."""
    return f"{volume}, slice {index}"


def file_name_of(name: str) -> str:
    """Return the name of the volume that a slice, or a tile of one, belongs to. Any other name stays as it is."""
    return _PART_OF_VOLUME.sub("", name)


def is_volume(name: str) -> bool:
    """Return whether this is the name of a NIfTI file or of a DICOM series."""
    return name.lower().endswith(_VOLUME_ENDINGS)


def are_volumes(files: Images) -> bool:
    """Return whether these are whole volumes, going by the first."""
    return len(files) > 0 and is_volume(files.name(0))


def are_slices(images: Images) -> bool:
    """Return whether these are slices of volumes, or tiles of those, going by the first."""
    return len(images) > 0 and _PART_OF_VOLUME.search(images.name(0)) is not None
