"""The DICOM files of a folder as one volume."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ssl_models.data.formats import dicom
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import reading
from ssl_models.data.images import Images
from ssl_models.data.stores import Rows
from ssl_models.data.volumes.names import SERIES_ENDING
from ssl_models.data.volumes.nifti import MAX_VOXELS, MODALITY_NOTE, import_nibabel

_GEOMETRY = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
_TO_NIFTI_AXES = np.diag([-1, -1, 1, 1])
"""DICOM's first two axes lead to the patient's left and back, and NIfTI's to the right and the front."""
_UNEVEN = 0.1
"""The share of the usual gap between slices by which a gap may differ from it."""
_SAME_POSITION = 1e-3
"""In millimetres."""
_SAME_GEOMETRY = 1e-2


def indices_by_folder(names: Iterable[str]) -> dict[str, list[int]]:
    """Return the indices of the files in each folder."""
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[name.rpartition("/")[0]].append(index)
    return indices


class SeriesStore:
    """A store with a NIfTI file for each folder of DICOM `files`, in the order of `indices_by_folder`."""

    def __init__(self, files: Images) -> None:
        self._files = files
        self._series = list(indices_by_folder(map(files.name, range(len(files)))).items())

    def __len__(self) -> int:
        return len(self._series)

    def read(self, row: int) -> bytes:
        """Return the series as a .nii file, or raise `BrokenImage` if it is no whole, evenly spaced volume."""
        _, indices = self._series[row]
        with reading():
            return _as_nifti([dicom.open_dicom(self._files.read(index)) for index in indices])

    def name(self, row: int) -> str:
        """Return the name of the series' folder."""
        folder, _ = self._series[row]
        return folder + SERIES_ENDING

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the size of each series' files together."""
        files = self._files
        return np.array([files.store.byte_sizes(files.rows[self._series[row][1]]).sum() for row in rows], np.int64)


def _as_nifti(datasets: Sequence[Any]) -> bytes:
    _check_one_series(datasets)
    first = datasets[0]
    along_row, along_column = np.array(first.ImageOrientationPatient, float).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    positions = np.array([dataset.ImagePositionPatient for dataset in datasets], float)
    order = np.argsort(positions @ normal)
    positions = positions[order]
    _check_gaps(positions @ normal)

    row_spacing, column_spacing = map(float, first.PixelSpacing)
    affine = np.eye(4)
    affine[:3, 0] = along_row * column_spacing
    affine[:3, 1] = along_column * row_spacing
    # Under a tilted gantry, this is not along the normal.
    affine[:3, 2] = (positions[-1] - positions[0]) / (len(order) - 1) if len(order) > 1 else normal
    affine[:3, 3] = positions[0]

    values = np.stack([dicom.grey_values(datasets[index]) for index in order]).T  # (columns, rows, slices)
    image = import_nibabel().Nifti1Image(values, _TO_NIFTI_AXES @ affine)
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = MODALITY_NOTE + dicom.modality(first)
    return bytes(image.to_bytes())


def _check_one_series(datasets: Sequence[Any]) -> None:
    series_count = len({dataset.get("SeriesInstanceUID") for dataset in datasets})
    if series_count > 1:
        raise BrokenImage(f"it holds {series_count:,} DICOM series; give each a folder of its own")
    if any(dicom.frame_count(dataset) > 1 or dicom.is_in_colour(dataset) for dataset in datasets):
        raise BrokenImage("it holds a file in colour or of several frames; convert it to NIfTI, as dcm2niix does")
    for tag in _GEOMETRY:
        if not all(dataset.get(tag) for dataset in datasets):
            raise BrokenImage(f"a file has no {tag}, so its place in the volume is unknown")
    grids = np.array(
        [
            [dataset.Rows, dataset.Columns, *dataset.PixelSpacing, *dataset.ImageOrientationPatient]
            for dataset in datasets
        ],
        float,
    )
    if np.ptp(grids, axis=0).max() > _SAME_GEOMETRY:
        raise BrokenImage("its slices differ in size or direction, as when a localiser lies among them")
    if len(datasets) * datasets[0].Rows * datasets[0].Columns > MAX_VOXELS:
        raise BrokenImage(f"it has more than {MAX_VOXELS:,} voxels")


def _check_gaps(heights: np.ndarray) -> None:
    """Raise `BrokenImage` unless the slices at these sorted heights, in millimetres, are evenly spaced."""
    gaps = np.diff(heights)
    if not len(gaps):
        return
    if gaps.min() < _SAME_POSITION:
        raise BrokenImage(
            f"several of its files lie at {heights[gaps.argmin()]:g} mm, as in a 4D series of times or echoes"
        )
    widest = gaps.argmax()
    if gaps[widest] > (1 + _UNEVEN) * gaps.min():
        raise BrokenImage(
            f"a slice is missing, or the spacing changes, between {heights[widest]:g} and {heights[widest + 1]:g} mm, "
            f"while other slices lie {gaps.min():.3g} mm apart"
        )
