"""From a frame that PyAV has decoded to the pixels that a player shows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_models.video.features.videos import BrokenVideo

# Colour matrices, by their numbers in ITU-T H.273.
_UNSPECIFIED = 2
_YCGCO = 8
_BT2020 = 9
_CONVERTIBLE = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, _BT2020)
"""FFmpeg's scaler refuses any other."""
_LIKE_BT2020 = (10, 14)
"""BT.2020 with constant luminance, and ICtCp."""
_FULL_RANGE = 2


class Converter:
    """Converts the frames of one stream. `stretch` is the width of its pixels over their height."""

    def __init__(self, stretch: float) -> None:
        from av.video.reformatter import VideoReformatter

        self._stretch = min(max(stretch, 0.25), 4)
        # Setting a scaler up costs more than a small frame's conversion, so each kind of output keeps its own.
        self._colour_scaler = VideoReformatter()
        self._grey_scaler = VideoReformatter()

    def pixels(self, frame: Any) -> Tensor:
        """Return (3, H, W) uint8 RGB, upright and with square pixels. Raises `BrokenVideo`."""
        width = max(1, round(frame.width * self._stretch))
        if frame.colorspace == _YCGCO and not frame.format.is_rgb:
            planes = _convert(self._colour_scaler, frame, format="yuv444p", width=width, dst_color_range=_FULL_RANGE)
            rgb = _rgb_from_ycgco(planes)
        else:
            rgb = _convert(self._colour_scaler, frame, format="rgb24", width=width)
        return torch.from_numpy(_upright(rgb, frame)).permute(2, 0, 1)

    def thumbnail(self, frame: Any, side: int) -> np.ndarray:
        """Return the whole frame as (side, side) uint8 greys, upright. Raises `BrokenVideo`."""
        greys = _convert(self._grey_scaler, frame, format="gray", width=side, height=side, interpolation="AREA")
        return _upright(greys, frame)


def _convert(scaler: Any, frame: Any, **target: Any) -> np.ndarray:
    """Return a frame in the `target` format. A colour matrix that the scaler refuses gives way to the nearest."""
    import av

    matrix = frame.colorspace
    if matrix not in _CONVERTIBLE:
        frame.colorspace = _BT2020 if matrix in _LIKE_BT2020 else _UNSPECIFIED
    try:
        return scaler.reformat(frame, **target).to_ndarray()
    except av.FFmpegError as error:
        raise BrokenVideo(f"its frames of {frame.format.name} cannot be converted ({error.strerror})") from None
    finally:
        frame.colorspace = matrix


def _rgb_from_ycgco(planes: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) RGB for (3, H, W) YCgCo planes in the full range."""
    luma = planes[0].astype(np.int16)
    green, orange = planes[1:].astype(np.int16) - 128
    rgb = np.dstack([luma - green + orange, luma + green, luma - green - orange])
    return rgb.clip(0, 255).astype(np.uint8)


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Turn and mirror `pixels` by the frame's display matrix, which shows (x, y) at (a x + c y, b x + d y)."""
    from av.sidedata.sidedata import SideDataContainer, Type

    # frame.side_data would form a cycle, and keep each frame until the next garbage collection.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    if matrix is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        swaps_axes = abs(b) > abs(a)
        if swaps_axes:
            pixels = pixels.swapaxes(0, 1)
        downwards = b if swaps_axes else d
        rightwards = c if swaps_axes else a
        if downwards < 0:
            pixels = pixels[::-1]
        if rightwards < 0:
            pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)
