"""Image files that viewers show and Pillow refuses, although their pixels are whole."""

import struct
import zlib

from PIL import Image

_PNG = b"\x89PNG\r\n\x1a\n"
_SHOWN_CHUNKS = (b"tRNS", b"eXIf")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_UNFILLED = (128, 128)


def repaired(content: bytes) -> bytes:
    """A JPEG with its end marker. A PNG without its text and colour profile, which may be too large or damaged."""
    if content.startswith(_JPEG_START):
        return content if content.endswith(_JPEG_END) else content + _JPEG_END
    if not content.startswith(_PNG):
        return content
    kept, at = [_PNG], len(_PNG)
    while at + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        chunk, at = content[at : at + 12 + length], at + 12 + length
        if kind[:1].isupper() or (kind in _SHOWN_CHUNKS and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]):
            kept.append(chunk)
    return b"".join(kept)


def ends_unfilled(image: Image.Image) -> bool:
    """The JPEG decoder leaves the blocks grey that a file no longer holds."""
    corner = image.crop((max(image.width - 4, 0), max(image.height - 4, 0), image.width, image.height))
    return image.format in ("JPEG", "MPO") and corner.getchannel(0).getextrema() in (_UNFILLED, (127, 127))
