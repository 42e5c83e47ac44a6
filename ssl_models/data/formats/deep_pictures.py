"""PNG, JPEG 2000 and Netpbm files of which Pillow would rescale the values, or keep only a part."""

import re
import struct
from typing import NamedTuple

import numpy as np

_PNG = b"\x89PNG"
_JP2 = b"\0\0\0\x0cjP  "
_CODESTREAM = b"\xff\x4f\xff\x51"
"""The markers SOC and SIZ, with which a JPEG 2000 codestream begins."""
_SIZ = struct.Struct(">4xIIII16xH")
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_NETPBM = re.compile(rb"P([2356])" + (_GAP + rb"(\d{1,9})") * 3 + rb"\s")


class Header(NamedTuple):
    shape: tuple[int, int, int]
    """Height, width and bands."""
    is_8_bit: bool = False


def deep_header(content: bytes) -> Header | None:
    """None for other formats, and for files that Pillow reads as they are stored."""
    if content.startswith(_PNG):
        return _png_header(content)
    if content.startswith((_JP2, _CODESTREAM)):
        return _jpeg_2000_header(content)
    found = _NETPBM.match(content)
    if found is None or int(found[4]) <= 255:
        return None
    return Header((int(found[3]), int(found[2]), 3 if found[1] in b"36" else 1))


def _png_header(content: bytes) -> Header | None:
    if content[24:25] != b"\x10":
        return None
    width, height, colour_type = struct.unpack_from(">IIxB", content, 16)
    return Header((height, width, {0: 1, 2: 3, 4: 2}.get(colour_type, 4)))


def _jpeg_2000_header(content: bytes) -> Header | None:
    start = content.index(_CODESTREAM) + len(_CODESTREAM)
    right, bottom, left, top, bands = _SIZ.unpack_from(content, start)
    # Each band has three bytes. The first is its number of bits less 1, plus 128 if it is signed.
    is_8_bit = max(content[start + _SIZ.size :][: 3 * bands : 3]) < 8
    if is_8_bit and bands in (1, 3):
        return None
    return Header((bottom - top, right - left, bands), is_8_bit)


def read_deep(content: bytes, header: Header) -> np.ndarray:
    """Return the (H, W, bands) values as they are stored."""
    from imagecodecs import jpeg2k_decode, png_decode

    if content.startswith(_PNG):
        values = np.atleast_3d(png_decode(content))
        return values[..., :1] if header.shape[2] == 1 else values  # One grey may be named as transparent.
    found = _NETPBM.match(content)
    if found is None:
        return np.atleast_3d(jpeg2k_decode(content, planar=False))
    count = int(np.prod(header.shape))
    body = content[found.end() :]
    if found[1] in b"23":
        return np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.uint16).reshape(header.shape)
    return np.frombuffer(body, ">u2", count).astype(np.uint16).reshape(header.shape)
