"""GeoTIFFs that GDAL wrote give predictions that GDAL places on the same grid."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from rasterio.transform import Affine
from support.maps import NORTH_UP, write_with_gdal
from support.processes import run

from ssl_models.data.formats.geotiff import read_grid
from ssl_models.data.formats.orientations import upright
from ssl_models.dense.classes.legend import Legend, LegendEntry
from ssl_models.dense.prediction.geo_maps import PlacedOutputs, write_geotiffs
from ssl_models.dense.tasks import parse_tasks

TURNED = Affine(9, 3, 500_000, 3, -9, 4_200_000)


def scene(seed, height, width):
    return np.random.default_rng(seed).integers(100, 3000, (4, height, width), dtype=np.uint16)


def task_with(*entries):
    (task,) = parse_tasks([f"cover:classes={len(entries)}"])
    return replace(task, legend=Legend(entries))


def write(folder, task, source, output, has_probabilities=False):
    strips = [{task: rows} for rows in output.split(100, dim=1)]
    placed = PlacedOutputs(read_grid(str(source)), output.shape[1:], strips)
    return write_geotiffs(folder, "a.b", [task], placed, has_probabilities, overview_side=100)[task]


@pytest.mark.parametrize(("transform", "order"), [(NORTH_UP, "little"), (TURNED, "big")])
@pytest.mark.parametrize(("highest", "nodata"), [(7, 255), (255, 254), (300, 65535)])
def test_a_mask_has_the_grid_the_colours_and_the_gaps(transform, order, highest, nodata, tmp_path):
    source = write_with_gdal(tmp_path / "in.tif", scene(0, 270, 300), transform, endianness=order)
    task = task_with(LegendEntry(1, "forêt & <lac>", (10, 20, 30)), LegendEntry(highest, "water", (0, 0, 255)))
    output = torch.randn(2, 270, 300, generator=torch.Generator().manual_seed(0))
    output[:, 260:, :9] = torch.nan
    overview = write(tmp_path, task, source, output, has_probabilities=True)

    expected = np.where(output[0] > output[1], 1, highest)
    expected[260:, :9] = nodata
    with rasterio.open(tmp_path / "cover/a.b.tif") as mask:
        assert (mask.crs.to_epsg(), mask.transform, mask.nodata) == (32630, transform, nodata)
        assert mask.block_shapes == [(256, 256)]
        assert mask.colormap(1)[1] == (10, 20, 30, 255)
        assert np.array_equal(mask.read(1), expected)
    with rasterio.open(tmp_path / "probabilities/cover/a.b.tif") as probabilities:
        assert (probabilities.transform, probabilities.descriptions) == (transform, ("forêt & <lac>", "water"))
        assert np.isnan(probabilities.nodata)
        np.testing.assert_allclose(probabilities.read(), output.softmax(0), atol=1e-6)
    assert np.array_equal(overview[0] == 0, expected[::3, ::3] == 1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_grid_refers_to_the_stored_pixels(orientation, tmp_path):
    stored = np.arange(12, dtype=np.float32).reshape(3, 4)
    tags = [(274, "H", 1, orientation), (33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5, 6, 0))]
    tifffile.imwrite(tmp_path / "in.tif", stored, extratags=tags)
    (task,) = parse_tasks(["depth"])
    write(tmp_path, task, tmp_path / "in.tif", torch.from_numpy(upright(stored, orientation).copy())[None])
    with rasterio.open(tmp_path / "depth/a.b.tif") as depth:
        assert np.array_equal(depth.read(1), stored)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    for seed in range(8):
        values = scene(seed, 32, 32)
        write_with_gdal(folder / f"data/images/{seed}.tif", values)
        write_with_gdal(folder / f"data/water/{seed}.tif", (values[:1] > 1500).astype(np.uint8))
    flags = f"--data {folder}/data --tasks water:classes=2 --backbone resnet10_narrow --decoder-width 16"
    run("train_multitask", f"{flags} --output-dir {folder}/run --max-steps 1 --num-workers 0").succeeded()
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--tile-size 32", "--canvas-size 64"])
def test_a_geotiff_gives_the_mask_of_a_plain_tiff_on_its_grid(flags, trained, tmp_path):
    values = scene(9, 300, 70)
    values[:, 250:270, 20:50] = 0
    values[0, :5] = 0  # The other bands still have data there.
    write_with_gdal(tmp_path / "data/placed.tif", values, nodata=0)
    plain = {"photometric": "minisblack", "planarconfig": "separate", "extratags": [(42113, "s", 0, "0")]}
    tifffile.imwrite(tmp_path / "data/plain.tif", values, **plain)
    command = f"--weights {trained} --data {tmp_path}/data --output-dir {tmp_path}/out {flags}"
    run("predict_multitask", command).succeeded()

    expected = np.array(Image.open(tmp_path / "out/water/plain.png"))
    expected[250:270, 20:50] = 255
    with rasterio.open(tmp_path / "out/water/placed.tif") as mask:
        assert (mask.crs.to_epsg(), mask.transform) == (32630, NORTH_UP)
        assert np.array_equal(mask.read(1), expected)
    assert (tmp_path / "out/overlays/water/placed.jpg").exists()
    run("predict_multitask", f"{command} --probabilities").refused("plain.tif is none")
    assert (tmp_path / "out/probabilities/water/placed.tif").exists()
