"""RGB weights start on the red, green and blue among many bands."""

import numpy as np
import pytest
import rasterio
import torch
from support.rasters import grey, opened, write_rasters

from ssl_models.core.errors import UserError
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.formats.rasters import Raster, read_raster
from ssl_models.data.formats.tiff_windows import read_window
from ssl_models.data.pixels.true_colour import true_colour_bands
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.evaluation.embedding.job import _with_fixed_mapping
from ssl_models.evaluation.network_config import NetworkConfig


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Blue", "GREEN ", "red", "NIR"], (3, 2, 1)),
        (["B02", "B03", "B04", "B08", "B8A"], (3, 2, 1)),
        (["SR_B1", "SR_B2", "SR_B3", "SR_B4"], (4, 3, 2)),
        ([None] * 13, (4, 3, 2)),
        ([None] * 11, ()),
        ([f"month {number}" for number in range(12)], ()),
        (["B2", "B3", "B4"] * 2, ()),
    ],
)
def test_gdals_names_say_which_bands_are_colours_also_in_a_tile(names, expected, tmp_path):
    path = tmp_path / "scene.tif"
    with rasterio.open(path, "w", "GTiff", 40, 40, len(names), dtype="uint16") as file:
        file.write(np.ones((len(names), 40, 40), np.uint16))
        file.descriptions = names
    tile = read_window(str(path), (40, 40), slice(0, 20), slice(0, 20))
    assert true_colour_bands(read_raster(path.read_bytes())) == expected
    assert true_colour_bands(read_raster(tile)) == expected


def test_twelve_frames_of_floats_are_not_sentinel():
    assert true_colour_bands(Raster(np.zeros((4, 4, 12), np.float32))) == ()


@pytest.fixture
def fitted(resnet_run, tmp_path):
    def as_sentinel(picture):
        return np.dstack([picture * np.uint16(5) + grey(band) * np.uint16(3) for band in range(13)])

    images = opened(write_rasters(tmp_path, 4, as_sentinel))
    network = open_backbone_with_preprocessing(NetworkConfig(weights=str(resnet_run)))
    return lambda bands=(), colours=(), **options: network.fitted_to(
        images, PixelsConfig(bands=bands, true_colour=colours), **options
    )


def test_thirteen_bands_give_the_features_of_the_true_colour_ones(fitted):
    inputs = torch.randn(2, 13, 32, 32, generator=torch.Generator().manual_seed(0))
    many, three = fitted(), fitted((4, 3, 2))
    assert [many.preprocessing.mean[index] for index in (3, 2, 1)] == list(three.preprocessing.mean)
    torch.testing.assert_close(many.backbone.eval()(inputs), three.backbone.eval()(inputs[:, [3, 2, 1]]))


def test_a_flag_names_other_bands_as_the_colours(fitted):
    inputs = torch.randn(2, 13, 32, 32, generator=torch.Generator().manual_seed(0))
    many, three = fitted(colours=(12, 8, 4)), fitted((12, 8, 4))
    torch.testing.assert_close(many.backbone.eval()(inputs), three.backbone.eval()(inputs[:, [11, 7, 3]]))
    with pytest.raises(UserError, match="the input has the bands 1 2 3 4"):
        fitted((1, 2, 3, 4), colours=(12, 8, 4))


def test_embedding_takes_the_true_colours_unless_its_folder_began_with_all_bands(resnet_run, tmp_path):
    images = opened(write_rasters(tmp_path, 2, lambda picture: np.dstack([picture * np.uint16(5)] * 13)))
    network = open_backbone_with_preprocessing(NetworkConfig(weights=str(resnet_run)))
    new = _with_fixed_mapping(network, images, PixelsConfig(), earlier_job=None)
    assert new.preprocessing.values.bands == (4, 3, 2)
    for digest in (new.digest(), network.for_embedding(images, PixelsConfig()).digest()):
        assert _with_fixed_mapping(network, images, PixelsConfig(), {"network": digest}).digest() == digest


def test_a_job_continues_with_the_kernels_that_it_began_with(fitted):
    spread = fitted(tuple(range(1, 14))).digest()
    on_true_colour = fitted().digest()
    assert spread != on_true_colour
    for digest in (spread, on_true_colour):
        assert fitted(has_begun=True, stored_digest=digest).digest() == digest
