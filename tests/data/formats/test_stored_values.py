"""Unusual files give the values that they store, or are refused with the cause."""

import io
import uuid

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from support.files import picture
from support.rasters import DICOM, grey, opened, tiff, with_noise, write_tiff

from ssl_models.core.preprocessing import AS_A_VIEWER
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import is_photo, read_raster
from ssl_models.data.pixels.levels import array_of, decode_as

COLOURS = np.asarray(picture(0))


def shown(content, reading=None):
    return array_of(decode_as(content, reading, 99)[0])


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize(("bands", "bits"), [(1, 15), (1, 12), (3, 16), (4, 16), (4, 12), (6, 12)])
def test_jpeg_2000_of_more_than_8_bits(container, bands, bits):
    values = with_noise(grey(0), bands, 0)
    content = imagecodecs.jpeg2k_encode(
        values.squeeze(), level=0, bitspersample=bits, codecformat=container, reversible=True
    )
    assert not is_photo(content)
    assert np.array_equal(read_raster(content).values, values)


def test_jpeg_2000_of_8_bits_is_a_photo():
    content = imagecodecs.jpeg2k_encode(COLOURS, level=0, reversible=True)
    assert is_photo(content)
    assert np.array_equal(shown(content), COLOURS)


@pytest.mark.parametrize(("magic", "bands"), [("P5", 1), ("P6", 3), ("P2", 1), ("P3", 3)])
def test_netpbm_of_12_bits(magic, bands):
    values = with_noise(grey(0), bands, 0)
    is_text = magic in ("P2", "P3")
    body = " ".join(map(str, values.flatten())).encode() if is_text else values.astype(">u2").tobytes()
    content = f"{magic}\n# A camera's remark\n40 36\n4095\n".encode() + body
    assert np.array_equal(read_raster(content).values, values)


def test_each_file_of_an_ome_set_gives_its_own_channel(tmp_path):
    ids = {f"cell_C{channel}.ome.tif": f"urn:uuid:{uuid.UUID(int=channel)}" for channel in range(3)}
    channels = "".join(f'<Channel ID="Channel:0:{channel}" SamplesPerPixel="1"/>' for channel in range(3))
    planes = "".join(
        f'<TiffData FirstC="{channel}" IFD="0" PlaneCount="1"><UUID FileName="{name}">{ids[name]}</UUID></TiffData>'
        for channel, name in enumerate(ids)
    )
    for channel, name in enumerate(ids):
        description = (
            '<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="{ids[name]}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
            f'SizeX="40" SizeY="36" SizeC="3" SizeZ="1" SizeT="1">{channels}{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / name, grey(channel) * np.uint16(9), metadata=None, description=description)
    assert tifffile.imread(tmp_path / "cell_C0.ome.tif").shape == (3, 36, 40)
    for images in (opened(tmp_path), opened(tmp_path, tile_size=40)):
        for channel in range(3):
            assert np.array_equal(read_raster(images.read(channel)).values, grey(channel)[..., None] * np.uint16(9))


def test_an_ome_file_that_holds_all_its_channels_gives_them():
    values = with_noise(grey(0), 5, 1)
    content = tiff(np.moveaxis(values, 2, 0), ome=True, metadata={"axes": "CYX"})
    assert np.array_equal(read_raster(content).values, values)


def test_a_palette_that_declares_a_value_for_no_data_gives_colours():
    palette = np.zeros((3, 256), np.uint16)
    palette[0, 1] = palette[1, 2] = 65535
    indices = 1 + (grey(0) > 128).astype(np.uint8)
    content = tiff(indices, photometric="palette", colormap=palette, extratags=[(42113, "s", 0, "255")])
    wanted = palette.T[indices] >> 8
    assert np.array_equal(shown(content), wanted)
    assert np.array_equal(read_raster(content).in_colours().values, wanted)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_stack_of_slices_and_channels_is_refused_unless_its_first_page_is_asked_for(dtype):
    stack = np.stack([grey(seed) for seed in range(12)]).reshape(4, 3, 36, 40).astype(dtype)
    content = tiff(stack, imagej=True, metadata={"axes": "ZCYX"})
    with pytest.raises(BrokenImage, match="several images, as 4 x 3 x 36 x 40"):
        shown(content)
    assert shown(content, AS_A_VIEWER).shape == (36, 40, 3)


def test_pages_that_were_written_one_by_one_are_bands():
    pages = [grey(seed) for seed in range(5)]
    by_pillow, by_tifffile = io.BytesIO(), io.BytesIO()
    first, *others = map(Image.fromarray, pages)
    first.save(by_pillow, "TIFF", save_all=True, append_images=others)
    with tifffile.TiffWriter(by_tifffile) as writer:
        for page in pages:
            writer.write(page)
    for file in (by_pillow, by_tifffile):
        assert not is_photo(file.getvalue())
        assert np.array_equal(read_raster(file.getvalue()).values, np.dstack(pages))


def test_a_preview_is_no_second_image_and_another_picture_is():
    def with_second_page(page):
        file = io.BytesIO()
        with tifffile.TiffWriter(file) as writer:
            writer.write(COLOURS)
            writer.write(page)
        return file.getvalue()

    assert np.array_equal(shown(with_second_page(COLOURS[::4, ::4])), COLOURS)
    with pytest.raises(BrokenImage, match=r"2 images.*--as-photos"):
        shown(with_second_page(COLOURS[::-1]))


def test_inks_that_cannot_be_converted_do_not_pass_for_red_green_and_blue(tmp_path):
    file = write_tiff(tmp_path / "a.tif", np.dstack([COLOURS, grey(1)]), photometric="separated", compression="png")
    with pytest.raises(BrokenImage, match="not RGB"):
        shown(file.read_bytes())
    with pytest.raises(BrokenImage, match="not RGB"):
        opened(tmp_path, tile_size=16).read(0)


def test_a_dicom_film_in_colour_is_refused_unless_its_first_frame_is_asked_for():
    file = DICOM / "SC_rgb_rle_2frame.dcm"
    with pytest.raises(BrokenImage, match=r"2 colour frames.*--as-photos"):
        shown(file.read_bytes())
    first = array_of(decode_as(file.read_bytes(), AS_A_VIEWER, 100)[0])
    assert np.array_equal(first, pydicom.dcmread(file).pixel_array[0])
