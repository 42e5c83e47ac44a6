"""A tile is that window of its whole image, in every form that tifffile writes."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import picture
from support.rasters import grey, opened, with_noise, write_tiff

from ssl_models.data.formats.rasters import is_photo, read_raster
from ssl_models.data.images import plain_images
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.sources.folders import FileStore
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.stores import MemoryStore

HEIGHT, WIDTH = 45, 70
COLOURS = np.asarray(picture(0, WIDTH, HEIGHT))
GREYS = COLOURS[..., 0]
PALETTE = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16) * 257
BANDS = with_noise(GREYS, 5, 2)
PAGES = np.moveaxis(BANDS, 2, 0)
CONTENTS = {
    "grey": (GREYS, {}),
    "white is zero": (GREYS, {"photometric": "miniswhite"}),
    "one bit": (GREYS > 128, {}),
    "palette": (GREYS, {"photometric": "palette", "colormap": PALETTE}),
    "rgb": (COLOURS, {}),
    "planar rgb": (np.moveaxis(COLOURS, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
    "rgba": (np.dstack([COLOURS, (GREYS > 40) * np.uint8(255)]), {"extrasamples": ["unassalpha"]}),
    "cmyk": (np.dstack([COLOURS, GREYS // 2]), {"photometric": "separated"}),
    "deep rgb": (COLOURS * np.uint16(13), {}),
    "deep white is zero": (GREYS * np.uint16(13), {"photometric": "miniswhite"}),
    "signed": (GREYS.astype(np.int16) - 99, {}),
    "floats": (GREYS / np.float32(7), {}),
    "bands": (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planar bands": (PAGES, {"photometric": "minisblack", "planarconfig": "separate"}),
    "pages": (PAGES, {"photometric": "minisblack"}),
    "8-bit slices": ((PAGES // 16).astype(np.uint8), {"imagej": True, "metadata": {"axes": "ZYX"}}),
    "ome channels": (PAGES, {"ome": True, "metadata": {"axes": "CYX"}}),
}


@st.composite
def tiff_forms(draw):
    """The values and the options of `tifffile.imwrite`."""
    name = draw(st.sampled_from(list(CONTENTS)))
    values, options = CONTENTS[name]
    lossy = ["jpeg"] if name in ("grey", "rgb") else []
    tags = [(274, "H", 1, draw(st.integers(1, 8)), False)]
    if draw(st.booleans()) and name not in ("one bit", "cmyk"):
        tags.append((42113, "s", 0, "7", False))
    return values, {
        **options,
        **draw(st.sampled_from([{}, {"rowsperstrip": 16}, {"tile": (16, 32)}])),
        "compression": draw(st.sampled_from([*lossy, None, "zlib", "lzw", "packbits"])),
        "byteorder": draw(st.sampled_from("<>")),
        "extratags": tags,
    }


def pixels(content):
    """What a network's input is made from."""
    if is_photo(content):
        return array_of(decode_as(content, None, WIDTH)[0])
    return read_raster(content).values


def assert_is_a_window(file, top, left, size):
    content = file.read_bytes()
    whole = pixels(content)
    in_a_folder = FileStore(file.parent, [file.name])
    in_an_archive = MemoryStore(["member.tif"], lambda _: content)
    for store in (in_a_folder, in_an_archive):
        scene = Scene(plain_images(store, np.arange(1)), 0)
        assert scene.shape == whole.shape[:2]
        tile = scene.window(top, left, size)
        assert is_photo(tile) == is_photo(content)
        assert np.array_equal(pixels(tile), whole[top : top + size, left : left + size])
        if not is_photo(content):
            assert read_raster(tile).nodata == read_raster(content).nodata


@settings(max_examples=80)
@given(tiff_forms(), st.integers(0, 36), st.integers(0, 36), st.integers(8, 40))
def test_a_tile_equals_that_window_of_its_image(form, top, left, size):
    values, options = form
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "scene.tif")
        tifffile.imwrite(file, values, **options)
        assert_is_a_window(file, top, left, size)


@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 16}])
def test_a_jpeg_compressed_tiff_is_read_in_place(tmp_path, layout):
    file = write_tiff(tmp_path / "a.tif", COLOURS, compression="jpeg", **layout)
    assert Scene(opened(tmp_path), 0).is_windowed
    assert_is_a_window(file, 9, 20, 30)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_photo_is(tmp_path, orientation):
    for name, values in (("photo.tif", GREYS), ("deep.tif", GREYS.astype(np.uint16))):
        tifffile.imwrite(tmp_path / name, values, extratags=[(274, "H", 1, orientation, False)])
    photo, deep = (pixels((tmp_path / name).read_bytes()) for name in ("photo.tif", "deep.tif"))
    assert np.array_equal(deep[..., 0], photo[..., 0])


def test_a_tile_with_more_bands_than_rows_keeps_its_axes(tmp_path):
    values = with_noise(GREYS, 20, 2)
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(read_raster(Scene(opened(tmp_path), 0).window(37, 50, 20)).values, values[37:, 50:])


def test_tiles_that_have_been_read_can_be_sent_to_a_spawned_worker(tmp_path):
    write_tiff(tmp_path / "a.tif", grey(0) * np.uint16(9))
    tiles = opened(tmp_path, tile_size=16)
    content = tiles.read(1)
    assert pickle.loads(pickle.dumps(tiles)).read(1) == content
