"""PNG, JPEG 2000 and Netpbm files of which Pillow would rescale the values, or keep only a part.

Such a file is called deep here: it has more than 8 bits for each value, or other bands than grey or RGB.
"""

import math
import re
import struct
from typing import NamedTuple

import numpy as np

_PNG = b"\x89PNG"
_PNG_HEADER_OFFSET = 16
_PNG_BIT_DEPTH = slice(24, 25)
_BANDS_OF_PNG_COLOUR_TYPE = {0: 1, 2: 3, 4: 2}
"""Grey, RGB, and grey with opacity. The only other 16-bit type is RGBA."""

_JP2 = b"\0\0\0\x0cjP  "
_CODESTREAM = b"\xff\x4f\xff\x51"
"""The markers SOC and SIZ, with which a JPEG 2000 codestream begins."""
_SIZ = struct.Struct(">4xIIII16xH")

_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
"""White space and comments, which separate the numbers of a Netpbm header."""
_NETPBM = re.compile(
    rb"P(?P<kind>[2356])%b(?P<width>\d{1,9})%b(?P<height>\d{1,9})%b(?P<maximum>\d{1,9})\s" % (_GAP, _GAP, _GAP)
)
_NETPBM_IN_COLOUR = (b"3", b"6")
_NETPBM_AS_TEXT = (b"2", b"3")


class Header(NamedTuple):
    """What a deep file says of its values."""

    shape: tuple[int, int, int]
    """Height, width and bands."""
    is_8_bit: bool = False


def deep_header(content: bytes) -> Header | None:
    """Return the header of a deep file. Return None for other formats, and for files that Pillow reads as stored."""
    if content.startswith(_PNG):
        return _png_header(content)
    if content.startswith((_JP2, _CODESTREAM)):
        return _jpeg_2000_header(content)
    return _netpbm_header(content)


def read_deep(content: bytes, header: Header) -> np.ndarray:
    """Return the (H, W, bands) values of a deep file as they are stored."""
    from imagecodecs import jpeg2k_decode, png_decode

    if content.startswith(_PNG):
        values = np.atleast_3d(png_decode(content))
        is_grey = header.shape[2] == 1
        return values[..., :1] if is_grey else values  # The decoder adds a band if one grey is named as transparent.
    netpbm = _NETPBM.match(content)
    if netpbm is None:
        return np.atleast_3d(jpeg2k_decode(content, planar=False))

    count = math.prod(header.shape)
    body = content[netpbm.end() :]
    if netpbm["kind"] in _NETPBM_AS_TEXT:
        numbers = re.sub(rb"#[^\r\n]*", b"", body).split()
        return np.array(numbers[:count], np.uint16).reshape(header.shape)
    return np.frombuffer(body, ">u2", count).astype(np.uint16).reshape(header.shape)


def _png_header(content: bytes) -> Header | None:
    if content[_PNG_BIT_DEPTH] != bytes([16]):
        return None
    width, height, colour_type = struct.unpack_from(">IIxB", content, _PNG_HEADER_OFFSET)
    return Header((height, width, _BANDS_OF_PNG_COLOUR_TYPE.get(colour_type, 4)))


def _jpeg_2000_header(content: bytes) -> Header | None:
    start = content.index(_CODESTREAM) + len(_CODESTREAM)
    right, bottom, left, top, bands = _SIZ.unpack_from(content, start)
    # Each band has three bytes. The first is its number of bits less 1, plus 128 if it is signed.
    first_band = start + _SIZ.size
    depths = content[first_band : first_band + 3 * bands : 3]
    is_8_bit = max(depths) < 8
    if is_8_bit and bands in (1, 3):
        return None
    return Header((bottom - top, right - left, bands), is_8_bit)


def _netpbm_header(content: bytes) -> Header | None:
    netpbm = _NETPBM.match(content)
    if netpbm is None or int(netpbm["maximum"]) <= 255:
        return None
    bands = 3 if netpbm["kind"] in _NETPBM_IN_COLOUR else 1
    return Header((int(netpbm["height"]), int(netpbm["width"]), bands))
