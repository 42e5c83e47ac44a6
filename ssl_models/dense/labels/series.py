"""DICOM series whose labels are NIfTI files. Each series takes the place of its files, as one volume."""

import numpy as np

from ssl_models.data.formats.photos import DICOM_SUFFIXES, NIFTI_SUFFIXES
from ssl_models.data.images import plain_images
from ssl_models.data.sources.folders import Listing, image_suffixes, suffix, without_suffix
from ssl_models.data.stores import JoinedStore
from ssl_models.data.volumes.series import SeriesStore, indices_by_folder


def with_series_as_volumes(listing: Listing) -> Listing:
    """Return the listing with a NIfTI file for each folder of DICOM files, if there are other NIfTI files too."""
    paths = listing.paths
    suffixes = list(map(suffix, paths))
    if NIFTI_SUFFIXES.isdisjoint(suffixes):
        return listing
    candidates = [row for row, kind in enumerate(suffixes) if kind not in NIFTI_SUFFIXES]
    kinds = image_suffixes([suffixes[row] for row in candidates], lambda index: listing.store.read(candidates[index]))
    if DICOM_SUFFIXES.isdisjoint(kinds):
        return listing

    is_dicom = np.array(
        [kind in kinds and not path.endswith("DICOMDIR") for kind, path in zip(suffixes, paths, strict=True)]
    )
    dicom_rows = np.flatnonzero(is_dicom)
    other_rows = np.flatnonzero(~is_dicom)
    series = SeriesStore(plain_images(listing.store, dicom_rows))
    store = JoinedStore([plain_images(listing.store, other_rows), plain_images(series, np.arange(len(series)))])

    nifti_stems = {_last_name(without_suffix(path)) for path in paths if suffix(path) in NIFTI_SUFFIXES}
    folders = indices_by_folder(paths[row] for row in dicom_rows.tolist())
    series_paths = [f"{_folder_of_case(folder, nifti_stems)}.nii" for folder in folders]
    return Listing(
        store, [*(paths[row] for row in other_rows.tolist()), *series_paths], listing.location, listing.splits
    )


def _folder_of_case(folder: str, nifti_stems: set[str]) -> str:
    """Return the innermost folder around a series that is named like a NIfTI file, or else the series' own."""
    enclosing = folder
    while enclosing and _last_name(enclosing) not in nifti_stems:
        enclosing = enclosing.rpartition("/")[0]
    return enclosing or folder


def _last_name(path: str) -> str:
    return path.rpartition("/")[2].casefold()
