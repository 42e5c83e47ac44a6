"""The pixel values of DICOM files, through the optional package pydicom."""

import io
from importlib.util import find_spec
from typing import Any

import numpy as np

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage

_PALETTE = "PALETTE COLOR"
_LOWEST_IS_WHITE = "MONOCHROME1"


def open_dicom(content: bytes) -> Any:
    """Return pydicom's data set of a file that holds an image, without decoding its pixels."""
    if not find_spec("pydicom"):
        raise UserError(f"{get_current_file() or 'This'} is a DICOM file. To read those: pip install pydicom")
    from pydicom import dcmread

    dataset = dcmread(io.BytesIO(content), force=True)
    if "Rows" not in dataset:
        raise BrokenImage("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _syntax_as_read(dataset)
    return dataset


def frame_count(dataset: Any) -> int:
    """Return the number of frames, which is 1 where the file does not say."""
    return int(dataset.get("NumberOfFrames") or 1)


def is_in_colour(dataset: Any) -> bool:
    """Return whether the pixels are colours, directly or through a palette."""
    return dataset.PhotometricInterpretation == _PALETTE or dataset.SamplesPerPixel == 3


def modality(dataset: Any) -> str:
    """Return the code of the kind of scan, such as CT or MR, or "" if the file does not say."""
    return str(dataset.get("Modality") or "").strip().upper()


def first_frame_in_colour(dataset: Any) -> np.ndarray:
    """Return the (H, W, 3) colours of the first frame."""
    from pydicom import pixels

    frame = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == _PALETTE:
        return pixels.apply_color_lut(frame, dataset)[..., :3]
    return frame


def grey_values(dataset: Any) -> np.ndarray:
    """Return (H, W) or (frames, H, W) float32 in the modality's units. Higher is brighter, and padding is NaN."""
    from pydicom import pixels

    stored = pixels.pixel_array(dataset)
    scales = _modality_scales(dataset)
    stored_by_scale = stored.reshape(len(scales), -1)
    scaled = [pixels.apply_modality_lut(part, scale) for part, scale in zip(stored_by_scale, scales, strict=True)]
    values = np.stack(scaled).reshape(stored.shape).astype(np.float32)

    if dataset.PhotometricInterpretation == _LOWEST_IS_WHITE:
        ends_of_range = pixels.apply_modality_lut(_stored_range(dataset), scales[0])
        values = float(ends_of_range.sum()) - values

    padding = dataset.get("PixelPaddingValue")
    if isinstance(padding, int):
        low, high = sorted([padding, dataset.get("PixelPaddingRangeLimit", padding)])
        values[(stored >= low) & (stored <= high)] = np.nan
    return values


def _syntax_as_read(dataset: Any) -> Any:
    """Return the transfer syntax of an old file that does not name it, from how pydicom could read its elements."""
    from pydicom import uid

    is_implicit, is_little_endian = dataset.original_encoding
    if is_implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


def _modality_scales(dataset: Any) -> list[Any]:
    """Return what maps stored values to units. An enhanced file has one scale for all frames, or one for each."""
    groups = [*dataset.get("SharedFunctionalGroupsSequence", ()), *dataset.get("PerFrameFunctionalGroupsSequence", ())]
    scales = [
        group.PixelValueTransformationSequence[0] for group in groups if "PixelValueTransformationSequence" in group
    ]
    return scales or [dataset]


def _stored_range(dataset: Any) -> np.ndarray:
    """Return the lowest and the highest value that the stored bits can hold."""
    is_signed = dataset.PixelRepresentation
    lowest = -(2 ** (dataset.BitsStored - 1)) if is_signed else 0
    return np.array([lowest, lowest + 2**dataset.BitsStored - 1])
