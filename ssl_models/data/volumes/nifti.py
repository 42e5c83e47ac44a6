"""Reading and writing NIfTI files, through the optional package nibabel."""

import gzip
import io
import logging
import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import reading

MAX_VOXELS = 1 << 30
MODALITY_NOTE = "modality="
"""Begins the description of a file that was made from a DICOM series, and is followed by its modality."""

_GZIP = b"\x1f\x8b"
_NIFTI_2_HEADER_BYTES = 540
"""A file begins with the length of its header, in either byte order."""
_QUICK_COMPRESSION = 1


class Volume(NamedTuple):
    """The voxels of a scan or of its labels, and where they lie."""

    values: np.ndarray
    """(I, J, K), with the axes as the file stores them."""
    image: Any
    """nibabel's image, for its `affine` from voxels to millimetres and its `header`."""

    @property
    def stated_modality(self) -> str:
        """The modality that the file's description gives, or ""."""
        description = self.image.header["descrip"].item().decode(errors="replace")
        return description.removeprefix(MODALITY_NOTE) if description.startswith(MODALITY_NOTE) else ""


def import_nibabel() -> Any:
    """Return nibabel, or say how to get it."""
    if not find_spec("nibabel"):
        raise UserError(f"{get_current_file()} is a volume. To read those: pip install nibabel")
    import nibabel

    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # It remarks on every header that it mends.
    return nibabel


def read_volume(content: bytes) -> Volume:
    """Return the volume in a .nii or .nii.gz file, or raise `BrokenImage`. A plain image is a volume of one slice."""
    nibabel = import_nibabel()
    with reading():
        file: Any = gzip.GzipFile(fileobj=io.BytesIO(content)) if content.startswith(_GZIP) else io.BytesIO(content)
        length = file.read(4)
        file.seek(0)
        is_nifti_2 = _NIFTI_2_HEADER_BYTES in (int.from_bytes(length, "little"), int.from_bytes(length, "big"))
        image = (nibabel.Nifti2Image if is_nifti_2 else nibabel.Nifti1Image).from_stream(file)
        _check_header(image)
        values = np.asanyarray(image.dataobj).reshape((*image.shape, 1)[:3])
    return Volume(values.astype(np.float32) if values.dtype.kind == "f" else values, image)


def write_like(values: np.ndarray, source: Volume, is_mask: bool) -> bytes:
    """Return a .nii.gz file with (I, J, K) or (I, J, K, channels) values on the grid of `source`.

    Only the header's geometry is copied. Its free text and its extensions may name the patient.
    """
    source_header = source.image.header
    if values.ndim == 3:
        values = values.reshape(source.image.shape)
    image = type(source.image)(values, affine=None)
    header = image.header
    header["pixdim"][:4] = source_header["pixdim"][:4]
    for name in ("xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"):
        header[name] = source_header[name]
    for name in ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"):
        header[name] = source_header[name]
    if is_mask:
        header.set_intent("label")
    return gzip.compress(image.to_bytes(), _QUICK_COMPRESSION, mtime=0)


def _check_header(image: Any) -> None:
    """Raise `BrokenImage` unless the header describes one volume of real numbers, of a size that can be held."""
    shape = " x ".join(map(str, image.shape))
    volume_count = math.prod(image.shape[3:])
    if volume_count != 1:
        raise BrokenImage(
            f"it is a 4D file of {shape} values, which holds {volume_count:,} volumes, such as times or modalities; "
            "save the one that is meant apart, as nibabel.four_to_three does"
        )
    if len(image.shape) < 2 or not 0 < math.prod(image.shape) <= MAX_VOXELS:
        raise BrokenImage(f"it has {shape} voxels, and a volume has up to {MAX_VOXELS:,} along two or three axes")
    if image.get_data_dtype().kind not in "iuf":
        raise BrokenImage("its voxels are colours or complex numbers; save one real number for each")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise BrokenImage("its affine does not place the voxels in space")
