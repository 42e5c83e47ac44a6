"""Whose scan each DICOM file is."""

import io
import os
from contextlib import suppress
from importlib.util import find_spec

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage
from ssl_models.data.formats.rasters import is_dicom
from ssl_models.data.images import Groups, Images
from ssl_models.data.index import numbered
from ssl_models.data.sources.folders import suffix
from ssl_models.data.workers import in_threads

_KINDS = {"PatientID": "DICOM patients", "StudyInstanceUID": "DICOM studies", "SeriesInstanceUID": "DICOM series"}
"""The widest first. An anonymiser often gives all files the same patient, or none."""
_LOOKED_AT = 8


def groups_of(images: Images) -> Groups | None:
    """Return the groups that the user gave; else those that DICOM files name; else those of the folders."""
    if images.groups is not None and images.groups.are_given:
        return images.groups
    return _patients(images) or images.groups


def _patients(images: Images) -> Groups | None:
    if not find_spec("pydicom") or not _holds_dicom(images):
        return None
    reading = in_threads(lambda index: _identifiers(images, index), range(len(images)), 8)
    headers = list(with_progress(reading, len(images), "DICOM headers read"))
    # A file without a patient goes by its study, and one without that by its series.
    for first, kind in enumerate(_KINDS.values()):
        codes, names = numbered(next(filter(None, header[first:]), "") for header in headers)
        if len(set(names) - {""}) > 1:
            return Groups(codes=codes, names=names, kind=kind, are_given=False)
    return Groups(codes=np.zeros(len(images), np.int64), names=["series"], kind="DICOM series", are_given=False)


def _holds_dicom(images: Images) -> bool:
    for index in np.linspace(0, len(images) - 1, _LOOKED_AT).astype(int).tolist():
        with suppress(BrokenImage):
            return suffix(images.name(index)) not in SUFFIXES | {"npy"} and is_dicom(images.read(index))
    return False


def _identifiers(images: Images, index: int) -> list[str]:
    from pydicom import dcmread

    name = images.name(index)
    try:
        file = name if os.path.isfile(name) else io.BytesIO(images.read(index))
        header = dcmread(file, force=True, stop_before_pixels=True, specific_tags=list(_KINDS))
        return [str(header.get(keyword) or "").strip() for keyword in _KINDS]
    except Exception:  # pydicom raises many kinds for a damaged file, which the run names when it meets it.
        return [""] * len(_KINDS)
