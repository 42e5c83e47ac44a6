"""An export's snippet prepares a raw image as scoring and embedding do."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from ssl_models.core.preprocessing import Preprocessing, ValueMap
from ssl_models.data.views.own_loop import Preprocess
from ssl_models.data.views.standardize import Standardize
from ssl_models.weights.exports.checking import _pixel_error
from ssl_models.weights.exports.preparing import preparing_code, raw_name

TWO_BANDS = ValueMap.like_photos((2, 1), 0, 1).stretched_to((0, 900), (3000, 1100))
MAPPINGS = {
    "photos": None,
    "one range": TWO_BANDS,
    "each file's range": replace(TWO_BANDS, scales_each_file=True),
    "each file's colours": replace(ValueMap.like_photos((1, 2, 3), 0, 1), scales_each_file=True, is_colour=True),
}


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize(("crop", "mode"), [("whole", "center"), ("centre", "center"), ("centre", "squash")])
def test_the_snippets_input_is_ours(mapping, crop, mode):
    values = MAPPINGS[mapping]
    preprocessing = Preprocessing(image_size=32, crop_share=0.875, crop_mode=mode).with_crop(crop)
    if values:
        preprocessing = preprocessing.taking(values)
    names = {"np": np, "Image": Image}
    exec(preparing_code(preprocessing, (32, 32), fits_image=True), names)
    prepared = torch.from_numpy(names["levels" if values else "rgb"]).permute(2, 0, 1)
    theirs = Standardize(preprocessing)(prepared[None])[0]
    ours = Preprocess(preprocessing)(names[raw_name(preprocessing, fits_image=True)])
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-3 if values else 0.03)


THREE_WINDOWS = ValueMap.like_photos((1, 1, 1), 0, 1).stretched_to((-1000, 0, 40), (400, 80, 900))
OF_VOLUMES = {
    "three windows": (THREE_WINDOWS, "slices"),
    "three windows on each scan's range": (replace(THREE_WINDOWS, scales_each_file=True), "slices"),
    "later with an opacity": (replace(ValueMap.like_photos((1,), 0, 255), stored_bands=2, has_opacity=True), "stored"),
    "later with two bands": (TWO_BANDS, "stored"),
}


@pytest.mark.parametrize("mapping", OF_VOLUMES)
def test_the_snippet_of_any_network_for_volumes_passes_the_exports_check(mapping):
    values, start = OF_VOLUMES[mapping]
    preprocessing = Preprocessing(image_size=32).taking(replace(values, is_for_volumes=True))
    names = {"np": np, "nibabel": nibabel}
    exec(preparing_code(preprocessing, (32, 32), fits_image=False), names)
    assert raw_name(preprocessing, fits_image=False) == start
    assert _pixel_error(preprocessing, names[start], names["levels"], fits_image=False) < 0.01
