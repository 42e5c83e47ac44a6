import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.files import encoded, picture

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage, decode
from ssl_models.data.images import plain_images
from ssl_models.data.stores import MemoryStore

TWIN = picture(0)


def pixels(content, longest=512):
    image, _ = decode(content, longest)
    assert image.mode == "RGB"
    return np.asarray(image).astype(float)


def error(content, twin):
    return np.abs(pixels(content) - np.asarray(twin.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("mode", "kind", "most"),
    [
        ("RGB", "BMP", 0),
        ("RGB", "TIFF", 0),
        ("RGB", "PPM", 0),
        ("RGB", "WEBP", 8),
        ("RGB", "AVIF", 8),
        ("RGBA", "PNG", 0),
        ("CMYK", "JPEG", 4),
        ("CMYK", "TIFF", 0),
    ],
)
def test_an_image_looks_like_its_rgb_twin(mode, kind, most):
    assert error(encoded(TWIN.convert(mode), kind), TWIN) <= most


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("LA", "PNG"), ("1", "BMP")])
def test_palette_and_grey_images(mode, kind):
    assert error(encoded(TWIN.convert(mode), kind), TWIN.convert(mode)) == 0


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<u2", 65535, "PPM"), ("f4", 1, "TIFF")],
)
def test_deep_grey_is_scaled_and_not_clipped(dtype, white, kind):
    grey = TWIN.convert("L")
    assert error(encoded(Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype)), kind), grey) == 0


def test_transparent_parts_are_white():
    assert pixels(encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0)))).min() == 255
    assert pixels(encoded(Image.new("P", (2, 2), 0), transparency=0)).min() == 255
    assert pixels(encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 51)))).max() == 204


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, kind):
    turn = Image.Transpose
    undone = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE, turn.ROTATE_90]
    undone += [turn.TRANSVERSE, turn.ROTATE_270]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = TWIN if orientation == 1 else TWIN.transpose(undone[orientation - 1])
    assert error(encoded(stored, kind, exif=exif), TWIN) < 8
    assert decode(encoded(stored, kind, exif=exif), 4)[1] == TWIN.size


def test_damaged_metadata_does_not_lose_the_image():
    assert error(encoded(TWIN, "JPEG", exif=b"Exif\0\0nonsense"), TWIN) < 8


def test_a_large_jpeg_is_never_decoded_at_full_size(monkeypatch):
    sizes, transpose = [], ImageOps.exif_transpose
    monkeypatch.setattr(
        ImageOps, "exif_transpose", lambda image, **options: (sizes.append(image.size), transpose(image, **options))
    )
    found = pixels(encoded(picture(0, 4800, 3600), "JPEG"))
    assert sizes == [(600, 450)]
    assert np.abs(found - np.asarray(picture(0, 512, 384))).mean() < 2


def png_claiming(width, height):
    content = bytearray(encoded(TWIN))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(picture(0, 200, 200), "JPEG")[:2000], "truncated"),
        (png_claiming(17_000, 16_000), "256,000,000 pixels"),
        (png_claiming(100_000, 100_000), "256,000,000 pixels"),
    ],
    ids=["empty", "html", "eps", "half", "over the limit", "far over"],
)
def test_a_broken_file_gives_its_reason(content, reason):
    with pytest.raises(BrokenImage, match=reason):
        decode(content, 512)


@pytest.mark.skipif("heic" in SUFFIXES, reason="pillow-heif is installed")
def test_a_heic_under_another_name_names_the_plug_in():
    with pytest.raises(BrokenImage, match="pillow-heif"):
        decode(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), 512)


@pytest.mark.real_data
def test_awkward_files_look_as_in_a_viewer(real_data):
    files = [file for file in (real_data / "awkward").iterdir() if file.suffix[1:].lower() in SUFFIXES]
    found = {file.name: pixels(file.read_bytes()) for file in files}
    assert len(found) == 30
    for orientation in range(2, 9):
        assert np.abs(found[f"exif_orientation_{orientation}.jpg"] - found["exif_orientation_1.jpg"]).mean() < 5
    assert found["camera_exif6.JPEG"].shape == (392, 294, 3)
    assert np.abs(found["cmyk.jpg"].mean((0, 1)) - found["cmyk_rgb_twin.jpg"].mean((0, 1))).max() < 5
    assert 100 < found["grey16.png"].mean() < 200
    assert (found["grey16.tif"].min(), found["grey16.tif"].max()) == (1, 3)


@pytest.mark.parametrize("kind", ["TGA", "PCX", "QOI", "SGI", "DDS"])
def test_rarer_formats(kind):
    assert kind.lower() in SUFFIXES
    assert error(encoded(TWIN, kind), TWIN) == 0


def png_with(kind, data, checksum=None):
    content, chunk = encoded(TWIN), kind + data
    return (
        content[:33]
        + struct.pack(">I", len(data))
        + chunk
        + struct.pack(">I", checksum or zlib.crc32(chunk))
        + content[33:]
    )


@pytest.mark.parametrize(
    "content",
    [
        png_with(b"zTXt", b"XMP\0\0" + zlib.compress(bytes(3 << 20))),
        png_with(b"iCCP", b"icc\0\0" + zlib.compress(bytes(3 << 20))),
        png_with(b"tEXt", b"a\0b", checksum=1),
        encoded(TWIN, "JPEG", quality=95)[:-2],
        encoded(TWIN, "JPEG", quality=95, progressive=True)[:-2],
    ],
    ids=["long text", "large profile", "spoilt text", "no end marker", "progressive without one"],
)
def test_whole_pixels_are_read_where_pillow_refuses_the_file(content):
    assert error(content, TWIN) < 8


def test_a_huge_image_is_shrunk_in_bands_to_the_same_picture(monkeypatch):
    exif, image = Image.Exif(), picture(0, 400, 300).convert("RGBA")
    exif[0x0112] = 6
    image.paste((0, 0, 0, 0), (0, 0, 100, 300))
    content = encoded(image, exif=exif)
    wanted = pixels(content, 100)
    monkeypatch.setattr("ssl_models.data.formats.photos._PIXELS_AT_ONCE", 100_000)
    assert decode(content, 100)[1] == (300, 400)
    assert np.abs(pixels(content, 100) - wanted).mean() < 2


def test_a_lack_of_memory_names_the_file(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "convert", exhausted)
    images = plain_images(MemoryStore(["huge.png"], lambda _: encoded(TWIN.quantize())), np.arange(1))
    with pytest.raises(UserError, match=r"Out of memory while decoding huge\.png"):
        decode(images.read(0), 512)
