"""From the values that a data set stores to a network's input."""

import shutil
import tarfile

import datasets
import numpy as np
import pydicom
import pytest
import torch
from support.files import picture, write_images
from support.rasters import DICOM, grey, opened, with_noise, write_rasters, write_tiff

from ssl_models import Preprocessing, RandomViews, UserError, ViewSpec, pack_images
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.core.settings.yaml_files import read_settings
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.sources.opening import open_source
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.views.own_loop import Preprocess
from ssl_models.methods.vicreg.config import VicregConfig
from ssl_models.nn.cells import locate_cells

WHOLE = Preprocessing(image_size=32)


def fitted(location, usual=WHOLE, **settings):
    return fit_to_data(usual, opened(location), PixelsConfig(**settings))


def inputs(preprocessing, folder):
    return torch.stack([Preprocess(preprocessing)(file) for file in sorted(folder.rglob("*.tif"))])


def correlation(first, second):
    return np.corrcoef(first.flatten(), second.flatten())[0, 1]


FORMS = {
    "float_255": (lambda x: x.astype(np.float32), 0),
    "decibels": (lambda x: x.astype(np.float32) / 10 - 30, 0),
    "kelvins": (lambda x: x / 1000 + 300, 0),
    "ct_int16": (lambda x: x.astype(np.int16) * 4 - 900, 0),
    "ten_bits": (lambda x: x.astype(np.uint16) * 4, 0),
    "rgb_infrared": (lambda x: np.dstack([x[::-1]] * 3 + [x]), 3),
    "thirteen_bands": (lambda x: with_noise(x, 13, 7), 7),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_its_content_and_its_brightness_with_no_flag(tmp_path, form):
    change, channel = FORMS[form]
    twin = inputs(WHOLE, write_rasters(tmp_path / "twin", 12, lambda x: x))[:, 0]
    found = inputs(fitted(write_rasters(tmp_path / form, 12, change)), tmp_path / form)[:, channel]
    assert correlation(found, twin) > 0.9995
    assert abs(found.mean()) < 0.1
    assert abs(found.std() - 1) < 0.1


def test_more_than_8_bits_reach_the_network(tmp_path):
    write_tiff(tmp_path / "a.tif", 4 * np.arange(1024, dtype=np.uint16).reshape(32, 32))
    assert (inputs(fitted(tmp_path), tmp_path).flatten().diff() > 0).all()


@pytest.mark.parametrize(
    ("marker", "declared", "flag"),
    [(np.nan, None, None), (-3.4e38, None, None), (-9999, None, None), (-5, -5, None), (-5, None, -5)],
)
def test_pixels_without_data_reach_neither_the_statistics_nor_the_network(tmp_path, marker, declared, flag):
    values = grey(0, 32, 32).astype(np.float32)
    values[:12] = marker
    write_tiff(tmp_path / "a.tif", values, declared)
    preprocessing = fitted(tmp_path, nodata=flag)
    assert preprocessing.values.mean == pytest.approx([values[12:].mean()], abs=0.01)
    assert preprocessing.values.low == (values[12:].min(),)
    assert inputs(preprocessing, tmp_path)[0, 0, :12].abs().max() < 1e-3


def test_hot_pixels_and_constant_bands_do_no_harm(tmp_path):
    def change(x):
        values = np.dstack([x * np.uint16(4), np.zeros_like(x)])
        values[0, 0, 0] = 60_000
        return values

    folder = write_rasters(tmp_path, 8, change, photometric="minisblack", planarconfig="contig")
    found = inputs(fitted(folder), folder)
    assert found[:, 0].std() == pytest.approx(1, abs=0.15)
    assert not found[:, 1].any()


@pytest.mark.parametrize("statistics", [{"mean": (0.25,), "std": (0.5,)}, {"mean": (1100,), "std": (2000, 2000)}])
def test_flags_override(tmp_path, statistics):
    write_tiff(tmp_path / "a.tif", values := with_noise(grey(0, 32, 32), 13, 7))
    found = inputs(fitted(tmp_path, bands=(8, 1), value_range=(100, 4100), **statistics), tmp_path)[0]
    wanted = (np.moveaxis(values[..., [7, 0]], 2, 0).clip(100) - 1100.0) / 2000
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bands": (6,)}, "band 6, and .* has 5"),
        ({"bands": (0,)}, "count from 1"),
        ({"value_range": (1, 0)}, "lower one first"),
        ({"mean": (1, 2)}, "each of 5"),
        ({"nodata": np.nan}, "always count"),
        ({"colour": True}, "three bands"),
    ],
)
def test_mistaken_flags(tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        fitted(write_rasters(tmp_path, 2), **settings)


def test_weights_keep_their_mapping_and_refuse_other_files(images, tmp_path):
    known = fitted(write_rasters(tmp_path / "a", 4, lambda x: x * np.uint16(4)))
    known = Preprocessing.from_json(known.to_json())
    brighter = write_rasters(tmp_path / "b", 4, lambda x: x * np.float32(8))
    assert fitted(write_rasters(tmp_path / "c", 4, lambda x: x * np.float32(3)), known) == known
    ends = 2 * known.values.low[0], 2 * known.values.high[0]
    stretched = fitted(brighter, known, value_range=ends)
    torch.testing.assert_close(inputs(stretched, brighter), inputs(known, tmp_path / "a"))
    with pytest.raises(UserError, match="3 bands of uint8, and the weights were trained on 1 band of uint16"):
        fitted(images, known)


@pytest.mark.parametrize("odd", [with_noise(grey(0), 6, 0), grey(0)])
def test_files_with_other_bands_are_named(tmp_path, odd):
    values = fitted(write_rasters(tmp_path, 6)).values
    write_tiff(tmp_path / "zebra" / "odd.tif", odd)
    with pytest.raises(UserError, match=r"\d\.tif has 5 bands of uint16, and .*odd\.tif has"):
        fitted(tmp_path)
    with pytest.raises(BrokenImage, match=r"\d\.tif has 5 bands of uint16"):
        decode_as(opened(tmp_path).read(6), values, 64)


def test_the_same_values_in_another_type_share_the_mapping(tmp_path):
    for name, dtype in (("a", np.uint16), ("b", np.float32)):
        write_rasters(tmp_path / name, 3, lambda x, dtype=dtype: with_noise(x, 5, 3).astype(dtype))
    preprocessing = fitted(tmp_path)
    assert not preprocessing.values.scales_each_file
    torch.testing.assert_close(*inputs(preprocessing, tmp_path).chunk(2))


def test_photos_stay_photos_beside_a_stray_file_or_when_asked(images, tmp_path):
    assert fitted(images) == WHOLE
    write_tiff(write_images(tmp_path / "mixed", 2) / "scan.tif", grey(0) * np.uint16(3))
    assert fitted(tmp_path / "mixed") == WHOLE
    assert fitted(write_rasters(tmp_path / "deep", 2, np.float32), as_photos=True).values is None


def test_a_given_window_may_clip_much_and_a_deviation_that_hides_everything_is_refused(tmp_path):
    folder = write_rasters(tmp_path, 4, np.float32)
    assert fitted(folder, value_range=(0, 50)).values.high == (50,)
    with pytest.raises(UserError, match=r"nearly constant.*--std"):
        fitted(folder, std=(1e5,))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "list", "lists", "arrays", "shards", "stream"])
def test_arrays_work_in_every_kind_of_source(tmp_path, kind):
    arrays, location = [with_noise(grey(seed), 5, 3) for seed in range(3)], tmp_path / "data"
    (folder := tmp_path / "files").mkdir()
    for at, values in enumerate(arrays):
        np.save(folder / f"{at}.npy", values)
    if kind == "zip":
        location = shutil.make_archive(location, "zip", folder)
    elif kind == "list":
        location.write_text("".join(f"files/{at}.npy {at}\n" for at in range(3)))
    elif kind == "shards":
        with tarfile.open(location := tmp_path / "a.tar", "w") as tar:
            for at in range(3):
                (tmp_path / "class").write_text(str(at))
                tar.add(folder / f"{at}.npy", f"{at}.npy"), tar.add(tmp_path / "class", f"{at}.cls")
    else:
        features = None if kind == "lists" else datasets.Features(cube=datasets.Array3D((36, 40, 5), "uint16"))
        datasets.Dataset.from_dict({"cube": arrays}, features).to_parquet(location := tmp_path / "a.parquet")
    found = open_source(str(location), DataConfig(streaming=kind == "stream")).splits[""]()
    found = found.sample(3) if kind == "stream" else found
    values = fit_to_data(WHOLE, found, PixelsConfig()).values
    levels = [
        {decode_as(images.read(at), value_map, 64)[0].tobytes() for at in range(3)}
        for images, value_map in ((found, values), (opened(folder), fitted(folder).values))
    ]
    assert levels[0] == levels[1]
    assert fingerprint(found, None)
    assert len(found.classes) == 3 * (kind in ("list", "shards"))


@pytest.mark.parametrize("name", ["{}.dcm", "IM000{}", "1.2.840.{}"])
def test_a_folder_of_dicom_files_under_any_usual_name(tmp_path, name):
    for at in range(3):
        shutil.copy(DICOM / "CT_small.dcm", tmp_path / name.format(at))
    shutil.copy(DICOM / "dicomdirtests" / "DICOMDIR", tmp_path)
    assert len(opened(tmp_path)) == 3
    assert fitted(tmp_path).values.low[0] == pytest.approx(
        pydicom.dcmread(DICOM / "CT_small.dcm").pixel_array.min() - 1024, abs=30
    )


def test_arrays_beside_photos_are_no_images(tmp_path):
    for file in write_images(tmp_path, 4).rglob("*.jpg"):
        np.save(file.with_suffix(".npy"), np.zeros((8, 8)))
    assert len(opened(tmp_path)) == 4


def test_without_colour_a_view_changes_only_each_channels_gain_and_offset(tmp_path):
    preprocessing = fitted(write_rasters(tmp_path, 4))
    batch = pack_images([with_noise(grey(0, 32, 32), 5, 3)] * 8, 32, range(8), preprocessing)
    plain, changed = (
        RandomViews([[ViewSpec(size=32, area=(1, 1), flip=0, jitter=x, greyscale=x, solarize=x)]], preprocessing)(batch)
        .views[0]
        .flatten(2)
        for x in (0, 1)
    )
    gains = changed.std(2, keepdim=True) / plain.std(2, keepdim=True)
    offsets = changed - gains * plain
    assert offsets.std(2).max() < 1e-4
    assert gains.std(1).min() > 0.01
    assert offsets[..., 0].std(1).min() > 0.01


def test_cells_follow_all_eight_orientations():
    places = np.moveaxis(np.mgrid[:255, :255], 0, 2)[..., [1, 0, 0]].astype(np.uint8)
    spec = ViewSpec(size=8, area=(0.3, 1), jitter=0, greyscale=0, vertical_flip=0.5, turn=0.5)
    views = RandomViews([[spec]], WHOLE)
    (images,), boxes = views(pack_images([places] * 64, 255, range(64)))
    cells, shown = locate_cells(boxes[0], 8, 8), views.standardize.undo(images).flatten(2)
    torch.testing.assert_close(torch.stack([cells.x, cells.y], 1), shown[:, :2], atol=0.012, rtol=0)
    assert len({(bool(x0 > x1), bool(y0 > y1), float(turned)) for x0, y0, x1, y1, turned in boxes[0]}) == 8


def test_a_quarter_turn_alone_never_mirrors():
    spec = ViewSpec(size=32, area=(1, 1), flip=0, jitter=0, greyscale=0, turn=1)
    found = RandomViews([[spec]], WHOLE)(pack_images([picture(0, 32, 32)] * 8, 32, range(8))).views[0]
    upright = Preprocess(WHOLE)(picture(0, 32, 32))
    turns = {next(k for k in (1, 3) if x.allclose(upright.rot90(k, (1, 2)), atol=1e-4)) for x in found}
    assert turns == {1, 3}


def test_a_list_with_a_column_of_arrays_beside_its_photos_gives_the_photos(images, tmp_path):
    (tmp_path / "a.csv").write_text(f"features,picture_file,label\nf/0.npy,{images}/cat/000.jpg,cat\n")
    assert opened(tmp_path / "a.csv").name(0).endswith("000.jpg")


def test_a_settings_file_gives_ranges_and_bands_as_people_write_them(tmp_path):
    (file := tmp_path / "a.yaml").write_text("value_range: -1000 -200\nbands: 4, 3, 2\nnodata: -1e4\n")
    assert read_settings(file, VicregConfig) == {"value_range": (-1000, -200), "bands": (4, 3, 2), "nodata": -10_000}
    file.write_text("bands: 1-12\n")
    with pytest.raises(UserError, match="a range or a list"):
        read_settings(file, VicregConfig)
