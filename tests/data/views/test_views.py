"""The device-side views against Pillow and torchvision. Tolerances are in grey levels, of 255."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from scipy.stats import ks_2samp
from support.files import picture
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import functional

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.pretraining import MultiCropConfig
from ssl_models.data.loading.batches import BatchPacker
from ssl_models.data.views import colour, geometry
from ssl_models.data.views.centre_view import CentreView
from ssl_models.data.views.random_views import RandomViews, multi_crop
from ssl_models.data.views.specs import ViewSpec

PIXELS = Preprocessing(image_size=32)
CROP_ONLY = ViewSpec(size=24, area=(0.1, 1), jitter=0, greyscale=0)
ADJUST = [functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation]


def textured(seed, width=96, height=80):
    """Smooth colours under pixel noise, which shows any error in a filter."""
    noise = np.random.default_rng(seed).normal(0, 30, (height, width, 3))
    return Image.fromarray((np.asarray(picture(seed, width, height)) + noise).clip(0, 255).astype(np.uint8))


def levels(image):
    return functional.pil_to_tensor(image).float()


def batch_of(images, side=96, seed=0):
    packer = BatchPacker(side)
    for image in images:
        packer.add(image)
    return packer.finish(hash_keys(seed, np.arange(len(images))))


def assert_within(found, expected, mean, largest):
    error = (found - expected).abs()
    assert error.mean() <= mean
    assert error.max() <= largest


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=5))
def test_packed_images_come_back_on_the_canvas(sizes):
    images = [textured(seed, *size) for seed, size in enumerate(sizes)]
    for image, canvas in zip(images, batch_of(images, 20).canvas(), strict=True):
        assert torch.equal(canvas[:, : image.height, : image.width], functional.pil_to_tensor(image))


@given(
    st.integers(0, 40), st.integers(0, 30), st.integers(1, 56), st.integers(1, 50), st.integers(8, 64), st.booleans()
)
def test_a_resized_crop_is_pillows(left, top, width, height, size, flipped):
    image = textured(0)
    expected = functional.resized_crop(image, top, left, height, width, [size, size], Image.Resampling.BICUBIC)
    crop = torch.tensor([[[left, top, width, height]]]).float()
    found = geometry.resized_crops(levels(image)[None], crop, torch.tensor([[flipped]]), size)
    assert_within(found[0], levels(ImageOps.mirror(expected) if flipped else expected), mean=0.4, largest=1.2)


@given(st.floats(0.1, 2))
def test_blur_is_pillows(sigma):
    """Pillow rounds after each of its six passes, by up to half a level."""
    image = textured(1, 48, 48)
    found = geometry.blur(levels(image)[None], torch.tensor([sigma]))
    assert_within(found[0], levels(image.filter(ImageFilter.GaussianBlur(sigma))), mean=1, largest=3)


def test_no_blur_changes_nothing():
    image = levels(textured(1, 48, 48))[None]
    assert torch.equal(geometry.blur(image, torch.zeros(1)), image)


def torchvision_jitter(image, amounts, order):
    for operation in order:
        amount = amounts[operation]
        image = functional.adjust_hue(image, amount) if operation == 3 else ADJUST[operation](image, 1 + amount)
    return image


@given(st.permutations(range(4)), st.tuples(*(st.floats(-most, most) for most in (0.4, 0.4, 0.2, 0.1))))
def test_jitter_in_any_order_is_torchvisions(order, amounts):
    image = levels(textured(2))
    found = colour.jitter(image[None], torch.tensor([amounts]), torch.tensor([order]))
    assert_within(found[0], 255 * torchvision_jitter(image / 255, amounts, order), mean=0.02, largest=0.05)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("operation", "amount", "mean", "largest"),
    [(0, 0.4, 0.6, 1), (1, 0.4, 0.7, 1.3), (2, 0.2, 0.6, 1.2), (3, 0.1, 2, 15)],
)
def test_each_colour_change_is_near_pillows(operation, amount, mean, largest, sign):
    """Pillow rounds down after each change, and holds a hue in 8 bits: one step of it is up to 6 levels."""
    image, amounts = textured(2), [sign * amount * (index == operation) for index in range(4)]
    found = colour.jitter(levels(image)[None], torch.tensor([amounts]), torch.arange(4)[None])
    assert_within(found[0], levels(torchvision_jitter(image, amounts, [operation])), mean, largest)


def test_greyscale_and_solarization_are_pillows_and_touch_only_the_chosen():
    image, chosen = textured(3), torch.tensor([True, False])
    both = levels(image).expand(2, -1, -1, -1)
    grey = levels(image.convert("L").convert("RGB"))
    assert_within(colour.greyscale(both, chosen), torch.stack([grey, both[1]]), mean=0.2, largest=0.51)
    assert torch.equal(colour.solarize(both, chosen), torch.stack([levels(ImageOps.solarize(image)), both[1]]))


def test_whole_views_equal_the_same_steps_in_pillow():
    images = [textured(seed, 60 + 4 * seed, 90 - 3 * seed) for seed in range(8)]
    views, batch = multi_crop(MultiCropConfig(image_size=32), PIXELS), batch_of(images)
    draws = views.draw(batch.keys, batch.sizes)
    made = [view for group in views(batch).views for view in group.split(len(images))]
    errors = []
    for view, index in np.ndindex(8, 8):
        (left, top, width, height), flipped, amounts, order, greyed, sigma, solarized, *_ = (
            x[view, index].tolist() for x in draws
        )
        size = made[view].shape[-1]
        image = (
            images[index].crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BICUBIC)
        )
        image = ImageOps.mirror(image) if flipped else image
        image = torchvision_jitter(image, amounts, order) if any(amounts) else image
        image = image.convert("L").convert("RGB") if greyed else image
        image = image.filter(ImageFilter.GaussianBlur(sigma))
        image = ImageOps.solarize(image) if solarized else image
        expected = functional.normalize(functional.to_tensor(image), PIXELS.mean, PIXELS.std)
        errors.append((made[view][index] - expected).abs().mean() * 255 * max(PIXELS.std))
    assert max(errors) < 3.5
    assert np.mean(errors) < 1.8


@pytest.mark.parametrize(("height", "width"), [(375, 500), (32, 32), (20, 400)])
def test_crops_are_distributed_as_torchvisions(height, width):
    torch.manual_seed(0)
    image, count = torch.empty(3, height, width), 2000
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(count)])
    keys, sizes = torch.from_numpy(hash_keys(np.arange(count))), torch.tensor([[height, width]]).expand(count, 2)
    ours = RandomViews([[replace(CROP_ONLY, area=(0.2, 1))]], PIXELS).draw(keys, sizes).crops[0, :, [1, 0, 3, 2]]
    assert all(ks_2samp(ours[:, column], theirs[:, column]).statistic < 0.06 for column in range(4))


def test_every_image_and_view_draws_for_itself_at_the_published_rates():
    count = 4000
    keys, sizes = torch.from_numpy(hash_keys(np.arange(count))), torch.tensor([[375, 500]]).expand(count, 2)
    draws = multi_crop(MultiCropConfig(), PIXELS).draw(keys, sizes)
    for happened, rates in [
        (draws.flipped, [0.5] * 8),
        (draws.jitter_amounts.any(2), [0.8] * 8),
        (draws.greyed, [0.2] * 8),
        (draws.sigma > 0, [1, 0.1] + [0.5] * 6),
        (draws.solarized, [0, 0.2] + [0] * 6),
    ]:
        assert happened.float().mean(1).tolist() == pytest.approx(rates, abs=0.03)
    assert draws.jitter_amounts.abs().amax((0, 1)).tolist() == pytest.approx([0.4, 0.4, 0.2, 0.1], abs=0.002)
    assert [draws.sigma[0].min(), draws.sigma[0].max()] == pytest.approx([0.1, 2], abs=0.01)
    assert len(draws.jitter_order[0].unique(dim=0)) == 24
    areas = draws.crops[2:, :, 2:].prod(2) / (375 * 500)
    assert [areas.min(), areas.max()] == pytest.approx([0.08, 0.3], abs=0.005)
    series = torch.cat([draws.flipped, draws.greyed, draws.crops[..., 0], draws.jitter_amounts[..., 0]])
    assert (torch.corrcoef(series) - torch.eye(len(series))).abs().max() < 0.07


def test_each_box_says_where_its_views_pixels_came_from():
    """Red rises with x and green with y, so a view's corners show their own origin."""
    images = []
    for width, height in [(96, 64), (50, 90), (80, 80), (33, 47)] * 8:
        x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
        images.append(Image.fromarray(np.dstack([x, y, 0 * x]).round().astype(np.uint8)))
    views = RandomViews(
        [[replace(CROP_ONLY, size=96)] * 2, [replace(CROP_ONLY, size=64, area=(0.08, 0.3))] * 3], PIXELS
    )
    groups, boxes = views(batch_of(images))
    shown = [views.standardize.undo(group) for group in groups]
    corners = torch.cat([torch.cat([group[:, :2, 0, 0], group[:, :2, -1, -1]], dim=1) for group in shown])
    assert_close(corners, boxes.flatten(0, 1), rtol=0, atol=0.006)  # A pixel of the source is 0.01 to 0.03.
    assert 0.3 < (boxes[..., 0] > boxes[..., 2]).float().mean() < 0.7


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1)])
def test_an_image_one_pixel_wide_has_finite_views_and_boxes(size):
    groups, boxes = multi_crop(MultiCropConfig(image_size=16), PIXELS)(batch_of([picture(0, *size)] * 4))
    assert all(tensor.isfinite().all() for tensor in (*groups, boxes))


def test_a_view_does_not_depend_on_the_rest_of_its_batch():
    views = multi_crop(MultiCropConfig(image_size=32, local_crops=0), PIXELS)
    (alone,), _ = views(batch_of([textured(0, 50, 40)]))
    (together,), _ = views(batch_of([textured(0, 50, 40), textured(1), textured(2)]))
    assert_close(together[::3], alone, rtol=0, atol=1e-4)
    assert together.is_contiguous(memory_format=torch.channels_last)


def test_a_users_tensor_function_augments_every_group_and_keeps_the_boxes():
    views = multi_crop(MultiCropConfig(image_size=32, local_crops=2), PIXELS)
    plain = views(batch_of([textured(0), textured(1)]))
    augmented = plain.map(lambda images: images + 1)
    assert_close(augmented.views, [plain.views[0] + 1, plain.views[1] + 1])
    assert_close(augmented.boxes, plain.boxes)


def test_the_evaluation_view_is_a_central_crop():
    image, view = textured(4), CentreView(Preprocessing(image_size=32, crop_share=0.875))
    expected = functional.center_crop(image, 70).resize((32, 32), Image.Resampling.BICUBIC)
    assert_within(255 * view.standardize.undo(view(batch_of([image])))[0], levels(expected), mean=0.4, largest=1.2)


def test_the_half_precision_products_of_a_gpu_stay_within_a_grey_level(monkeypatch):
    views = multi_crop(MultiCropConfig(image_size=32, solarize_probability=0), PIXELS)
    batch = batch_of([textured(seed) for seed in range(4)])
    exact = views(batch).views
    monkeypatch.setattr("ssl_models.data.views.rendering._product_dtype", lambda *_: torch.float16)
    for half, full in zip(views(batch).views, exact, strict=True):
        assert not torch.equal(half, full)
        assert_within(58 * half, 58 * full, mean=0.15, largest=1)


@pytest.mark.gpu(in_process=True)
def test_views_on_a_gpu_equal_those_on_the_cpu():
    views = multi_crop(MultiCropConfig(image_size=64, solarize_probability=0), PIXELS)
    batch = batch_of([textured(seed) for seed in range(16)])
    expected, found = views(batch), views.cuda()(batch.map_tensors(torch.Tensor.cuda))
    assert_close(found.boxes.cpu(), expected.boxes)
    for on_gpu, on_cpu in zip(found.views, expected.views, strict=True):
        assert_within(58 * on_gpu.cpu(), 58 * on_cpu, mean=0.3, largest=3)
