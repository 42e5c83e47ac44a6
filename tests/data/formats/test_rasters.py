"""Files give the values that their own libraries give, whole and in tiles."""

import io
import tracemalloc
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import skimage
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from support.files import encoded, picture
from support.rasters import DICOM, grey, opened, tiff, with_noise, write_tiff

from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import as_npy, is_photo, read_raster
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.sources.tiles import tile_starts
from ssl_models.data.splits.division import divide
from ssl_models.data.splits.holdout import FOR_PRETRAINING, choose_groups

LAYOUTS = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "lzw strips": {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
    "zstd tiles": {"compression": "zstd", "tile": (16, 32), "bigtiff": True},
    "planar tiles": {"compression": "zlib", "tile": (16, 16), "planarconfig": "separate"},
    "pages": {"compression": "packbits", "planarconfig": None},
}


def write_in_layout(file, values, layout):
    options = {"photometric": "minisblack", "planarconfig": "contig", **LAYOUTS[layout]}
    tifffile.imwrite(file, values if options["planarconfig"] == "contig" else np.moveaxis(values, 2, 0), **options)
    return file


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int16", "uint32", "float32"])
def test_a_tiff_gives_its_values_whole_and_in_tiles(tmp_path, layout, dtype):
    values = with_noise(grey(0, 70, 50), 6, 2).astype(dtype)
    assert np.array_equal(read_raster(write_in_layout(tmp_path / "a.tif", values, layout).read_bytes()).values, values)
    assert_tiles(opened(tmp_path, tile_size=24), values)


def assert_tiles(tiles, values):
    places = [(top, left) for top in (0, 13, 26) for left in (0, 23, 46)]
    assert len(tiles) == len(places)
    for index, (top, left) in enumerate(places):
        assert np.array_equal(read_raster(tiles.read(index)).values, values[top : top + 24, left : left + 24])
        assert tiles.name(index).endswith(f", tile {top}_{left}")


COLOURS = np.asarray(picture(0, 70, 50))
BANDS = with_noise(grey(0, 70, 50), 13, 7)


@pytest.mark.parametrize(
    ("name", "content", "values", "photo"),
    [
        ("a.npy", as_npy(BANDS), BANDS, False),
        ("a.npy", as_npy(np.moveaxis(BANDS, 2, 0)), BANDS, False),
        ("a.npy", as_npy(COLOURS), COLOURS, True),
        ("a.tif", tiff(BANDS), BANDS, False),  # Without options, tifffile writes a page for each row.
        ("a.tif", tiff(np.moveaxis(COLOURS, 2, 0), imagej=True, metadata={"axes": "CYX"}), COLOURS, False),
        ("a.tif", tiff(COLOURS, compression="lzw"), COLOURS, True),
        ("a.png", imagecodecs.png_encode(COLOURS * np.uint16(13)), COLOURS * np.uint16(13), False),
        ("a.png", imagecodecs.png_encode(BANDS[..., 7].copy()), BANDS[..., 7:8], False),
        ("a.png", encoded(picture(0, 70, 50)), COLOURS, True),
    ],
    ids=range(9),
)
def test_other_formats_too(tmp_path, name, content, values, photo):
    assert np.array_equal(read_raster(content).values, values)
    assert is_photo(content) == photo
    (tmp_path / name).write_bytes(content)
    assert_tiles(opened(tmp_path, tile_size=24), values)
    if photo:
        assert np.array_equal(array_of(decode_as(content, None, 99)[0]), values)


def test_a_fourth_band_is_opacity_only_if_it_looks_so():
    assert is_photo(tiff(np.dstack([COLOURS, (grey(1, 70, 50) > 99) * np.uint8(255)])))
    assert not is_photo(tiff(np.dstack([COLOURS, grey(1, 70, 50)])))


@pytest.mark.parametrize(
    "name", ["CT_small", "MR_small_bigendian", "MR_small_RLE", "MR_small_jp2klossless", "rtdose", "SC_rgb_small_odd"]
)
def test_pydicoms_samples(name):
    file = pydicom.dcmread(DICOM / f"{name}.dcm")
    wanted = pydicom.pixels.apply_modality_lut(file.pixel_array, file)
    wanted = np.moveaxis(wanted, 0, 2) if name == "rtdose" else np.atleast_3d(wanted)
    assert np.array_equal(read_raster((DICOM / f"{name}.dcm").read_bytes()).values, wanted)


def test_dicoms_inverted_greys_and_padding():
    file = pydicom.dcmread(DICOM / "CT_small.dcm")
    stored = file.pixel_array
    file.PhotometricInterpretation, file.PixelPaddingValue = "MONOCHROME1", int(stored[0, 0])
    file.save_as(content := io.BytesIO())
    wanted = np.where(stored == stored[0, 0], np.nan, -1 - stored + file.RescaleIntercept)
    assert np.array_equal(read_raster(content.getvalue()).values[..., 0], wanted, equal_nan=True)


@pytest.mark.parametrize("name", ["cell.png", "ihc.png", "microaneurysms.png", "multipage.tif"])
def test_scikit_images_samples(name):
    file = Path(skimage.data_dir, name)
    wanted = skimage.io.imread(file)
    wanted = np.moveaxis(wanted, 0, 2) if name.endswith("tif") else np.atleast_3d(wanted)
    assert np.array_equal(read_raster(file.read_bytes()).values, wanted)


@given(
    st.sampled_from([tiff(BANDS[..., 7], compression="zlib"), as_npy(BANDS), (DICOM / "CT_small.dcm").read_bytes()]),
    st.data(),
)
def test_a_file_that_is_cut_short_is_broken(content, data):
    with pytest.raises(BrokenImage):
        read_raster(content[: data.draw(st.integers(0, len(content) // 4))])


def test_an_array_of_objects_is_not_unpickled():
    np.save(file := io.BytesIO(), np.array([[{}]]))
    with pytest.raises(BrokenImage, match="pickle"):
        read_raster(file.getvalue())


@given(st.integers(1, 3000), st.integers(8, 300))
def test_tiles_cover_a_length_and_stay_inside_it(length, size):
    starts = tile_starts(length, size)
    assert (starts[0], starts[-1], len(starts)) == (0, max(length - size, 0), -(-length // size))
    assert (np.diff(starts) <= size).all()


def test_a_scenes_tiles_are_held_out_together_and_have_its_class(tmp_path):
    for scene in range(7):
        write_tiff(tmp_path / "ab"[scene % 2] / f"{scene}.tif", grey(scene, 64, 40 + 8 * scene).astype(np.int16))
    division = divide(opened(tmp_path, tile_size=8), None, lambda tiles: choose_groups(tiles, 0.2, FOR_PRETRAINING))
    parts = division.train, division.evaluation
    train, held = ({part.name(at).partition(", ")[0] for at in range(len(part))} for part in parts)
    assert held
    assert len(train) + len(held) == 7
    assert all(Path(x.name(at)).parent.name == x.classes[x.labels[at]] for x in parts for at in range(len(x)))


@pytest.mark.parametrize("layout", ["plain", "zstd tiles", "lzw strips"])
def test_a_tile_takes_far_less_memory_than_its_scene(tmp_path, layout):
    write_in_layout(tmp_path / "a.tif", np.zeros((1024, 1024, 8), np.uint16), layout)
    tracemalloc.start()
    opened(tmp_path, tile_size=64).read(100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1024 * 1024 * 16 / 8
