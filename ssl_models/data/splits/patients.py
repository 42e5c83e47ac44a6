"""The groups that a hold-out keeps whole. A volume's slices are one, and DICOM headers name the patient."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from ssl_models.core.progress import with_progress
from ssl_models.data.formats.photos import NIFTI_SUFFIXES, SUFFIXES, BrokenImage
from ssl_models.data.formats.rasters import is_dicom
from ssl_models.data.images import ALONE, Groups, Images
from ssl_models.data.index import numbered
from ssl_models.data.sources.folders import suffix
from ssl_models.data.volumes.names import are_slices, file_name_of
from ssl_models.data.workers import in_threads

_GROUP_KINDS = {"PatientID": "DICOM patients", "StudyInstanceUID": "DICOM studies", "SeriesInstanceUID": "DICOM series"}
"""The tags that group files, the widest first. An anonymiser often gives all files the same patient, or none."""
_FILES_TRIED = 8
_THREADS = 8


def groups_of(images: Images) -> Groups | None:
    """Return the groups that the user gave; else those that DICOM files name; else those of the folders.

    The slices of a volume that is in none of those are a group of their own.
    """
    if are_slices(images):
        return _with_volumes(images)
    if images.groups is not None and images.groups.are_given:
        return images.groups
    if find_spec("pydicom") and holds_dicom(images):
        return _dicom_groups(images)
    return images.groups


def _with_volumes(slices: Images) -> Groups:
    volume_codes, paths = numbered(file_name_of(slices.name(index)) for index in range(len(slices)))
    volume_names = [os.path.basename(path.rstrip("/")) for path in paths]
    groups = slices.groups
    if groups is None:
        return Groups(codes=volume_codes, names=volume_names, kind="volumes", are_given=False)
    codes = np.where(groups.codes == ALONE, len(groups.names) + volume_codes, groups.codes)
    return replace(groups, codes=codes, names=[*groups.names, *volume_names])


def holds_dicom(images: Images) -> bool:
    """Return whether the first of a few files that can be read is a DICOM file."""
    for index in np.linspace(0, len(images) - 1, _FILES_TRIED).astype(int).tolist():
        with suppress(BrokenImage):
            is_named_otherwise = suffix(images.name(index)) in SUFFIXES | NIFTI_SUFFIXES | {"npy"}
            return not is_named_otherwise and is_dicom(images.read(index))
    return False


def _dicom_groups(images: Images) -> Groups:
    """Return the groups by the widest tag that tells any files apart, or else one group of all."""
    reading = in_threads(partial(_read_identifiers, images), range(len(images)), _THREADS)
    identifiers_of_files = list(with_progress(reading, len(images), "DICOM headers read"))
    for level, kind in enumerate(_GROUP_KINDS.values()):
        # A file without a patient goes by its study, and one without that by its series.
        codes, names = numbered(_first_given(identifiers[level:]) for identifiers in identifiers_of_files)
        if len(set(names) - {""}) > 1:
            return Groups(codes=codes, names=names, kind=kind, are_given=False)
    return Groups(codes=np.zeros(len(images), np.int64), names=["series"], kind="DICOM series", are_given=False)


def _first_given(identifiers: Sequence[str]) -> str:
    return next(filter(None, identifiers), "")


def _read_identifiers(images: Images, index: int) -> list[str]:
    """Return a file's patient, study and series, with "" for each that it does not give."""
    from pydicom import dcmread

    name = images.name(index)
    try:
        # Given a path, pydicom reads only the header.
        file = name if os.path.isfile(name) else io.BytesIO(images.read(index))
        header = dcmread(file, force=True, stop_before_pixels=True, specific_tags=list(_GROUP_KINDS))
        return [str(header.get(tag) or "").strip() for tag in _GROUP_KINDS]
    except Exception:  # pydicom raises many kinds for a damaged file, which the run names when it meets it.
        return [""] * len(_GROUP_KINDS)
