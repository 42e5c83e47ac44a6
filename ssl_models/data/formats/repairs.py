"""Image files that viewers show and Pillow refuses, although their pixels are whole."""

import struct
import zlib

from PIL import Image

_PNG = b"\x89PNG\r\n\x1a\n"
_CHUNK_FRAME_BYTES = 12
"""A PNG chunk has its length and its type before its data, and a checksum after it, each of four bytes."""
_CHUNKS_THAT_CHANGE_THE_LOOK = (b"tRNS", b"eXIf")

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_UNFILLED_RANGES = ((128, 128), (127, 127))
_CORNER_SIDE = 4


def repaired(content: bytes) -> bytes:
    """Return a JPEG with its end marker, and a PNG without its text and colour profile. Other files stay as they are.

    A PNG's text and profile may be damaged, or too large for Pillow.
    """
    if content.startswith(_JPEG_START):
        return content if content.endswith(_JPEG_END) else content + _JPEG_END
    if content.startswith(_PNG):
        return _without_optional_chunks(content)
    return content


def ends_unfilled(image: Image.Image) -> bool:
    """Return whether a decoded JPEG was cut short: the decoder leaves the blocks grey that the file no longer holds."""
    if image.format not in ("JPEG", "MPO"):
        return False
    left = max(image.width - _CORNER_SIDE, 0)
    top = max(image.height - _CORNER_SIDE, 0)
    last_corner = image.crop((left, top, image.width, image.height))
    return last_corner.getchannel(0).getextrema() in _UNFILLED_RANGES


def _without_optional_chunks(png: bytes) -> bytes:
    pieces = [_PNG]
    start = len(_PNG)
    while start + _CHUNK_FRAME_BYTES <= len(png):
        length, chunk_type = struct.unpack_from(">I4s", png, start)
        end = start + _CHUNK_FRAME_BYTES + length
        chunk = png[start:end]
        is_critical = chunk_type[:1].isupper()
        if is_critical or (chunk_type in _CHUNKS_THAT_CHANGE_THE_LOOK and _has_right_checksum(chunk)):
            pieces.append(chunk)
        start = end
    return b"".join(pieces)


def _has_right_checksum(chunk: bytes) -> bool:
    type_and_data = chunk[4:-4]
    return zlib.crc32(type_and_data).to_bytes(4) == chunk[-4:]
