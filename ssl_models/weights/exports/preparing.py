"""The lines of an export's snippet that go from a raw image to the pixels that the network is given."""

from functools import partial

from ssl_models.core.preprocessing import Preprocessing, ValueMap
from ssl_models.data.stretching import NEAR, TAIL, THINNED_SIDE

_PHOTO = "{name} = np.random.default_rng(0).integers(0, 256, {shape}, np.uint8)  # Your image."
_STORED_VALUES = """
low, high, mean = np.array([{low}, {high}, {mean}])
stored = np.random.default_rng(0).uniform(min(low), max(high), {shape})  # Your image as stored, with its bands last.
values = stored[..., {bands}]
values = np.where((abs(values) <= 1e30){conditions}, values, np.nan)  # Treat a file's own no-data value so too.
"""
_SCALING_BY_OWN_RANGE = f"""
step = 1 + max(values.shape[:2]) // {THINNED_SIDE}  # Each image is scaled by its own range, but for a few hot pixels.
lowest, first, last, highest = np.nanquantile(values[::step, ::step], [0, {TAIL}, {1 - TAIL}, 1], axis={{axes}})
margin = np.where(last > first, {NEAR} * (last - first), np.inf)
lowest, highest = np.maximum(lowest, first - margin), np.minimum(highest, last + margin)
start, end = np.array({{usual_range}})
values = start + (end - start) * (values - lowest) / np.where(highest > lowest, highest - lowest, 1)
"""
_LEVELS = (
    "levels = (255 * ((np.where(np.isnan(values), mean, values) - low) / (high - low)).clip(0, 1)).astype(np.float32)"
)
_CENTRE_CROP = """
height, width = {name}.shape[:2]
kept_height, kept_width = {crop_size}  # Only the centre is shown to the network.
top, left = round((height - kept_height) / 2), round((width - kept_width) / 2)
{name} = {name}[top : top + kept_height, left : left + kept_width]
"""
_RESIZED_PHOTO = "rgb = np.array(Image.fromarray({name}).resize(({width}, {height}), {kernel}))"
_RESIZED_LEVELS = """
for new_size in (({width}, len(levels)), ({width}, {height})):  # Overshoot is clipped after each pass, as for bytes.
    channels = [Image.fromarray(channel).resize(new_size, {kernel}) for channel in levels.transpose(2, 0, 1)]
    levels = np.dstack(channels).clip(0, 255)
"""


def preparing_code(preprocessing: Preprocessing, size: tuple[int, int], fits_image: bool) -> str:
    """Return code that ends with `rgb` or, for a mapping of values, with `levels`: (H, W, channels) in 0..255.

    With `fits_image` it starts from an image of another shape, which it crops and resizes as `preprocessing` says.
    """
    values = preprocessing.values
    # An image that is larger, and not square, puts both the crop and the resizing to the test.
    shape = (size[0] * 5 // 4, size[1] * 2) if fits_image else size
    if values:
        parts = _value_mapping_code(values, shape)
    else:
        parts = [_PHOTO.format(name=raw_name(preprocessing, fits_image), shape=(*shape, 3))]
    if fits_image:
        parts += _cropping_and_resizing_code(preprocessing, size)
    return "\n".join(part.strip() for part in parts)


def raw_name(preprocessing: Preprocessing, fits_image: bool) -> str:
    """Return the name of the image that the code starts from."""
    if preprocessing.values:
        return "stored"
    return "photo" if fits_image else "rgb"


def _value_mapping_code(values: ValueMap, shape: tuple[int, int]) -> list[str]:
    """Return the pieces of code that lead from a file's `stored` values to `levels`."""
    conditions = "" if values.nodata is None else f" & (values != {values.nodata})"
    if values.has_opacity:
        conditions += " & (stored[..., -1:] != 0)"
    stored = _STORED_VALUES.format(
        low=list(values.low),
        high=list(values.high),
        mean=list(values.mean),
        shape=(*shape, values.stored_bands or max(values.bands)),
        bands=[band - 1 for band in values.bands],
        conditions=conditions,
    )
    if not values.scales_each_file:
        return [stored, _LEVELS]
    scaling = _SCALING_BY_OWN_RANGE.format(
        axes=None if values.is_colour else (0, 1),  # Colours share one range, and other bands each have theirs.
        usual_range=[list(limits) for limits in values.usual_range],
    )
    return [stored, scaling, _LEVELS]


def _cropping_and_resizing_code(preprocessing: Preprocessing, size: tuple[int, int]) -> list[str]:
    """Return the pieces of code that bring `photo`, or `levels`, to `size`."""
    kernel = f"Image.Resampling.{preprocessing.interpolation.upper()}"
    template = _RESIZED_LEVELS if preprocessing.values else _RESIZED_PHOTO
    resizing = partial(template.format, height=size[0], width=size[1], kernel=kernel)
    share = preprocessing.crop_share
    if preprocessing.crop_mode == "squash" and share == 1:
        return [resizing(name="photo")]
    if preprocessing.crop_mode == "squash":
        crop_size = f"round({share} * height), round({share} * width)"
    else:
        crop_size = f"[round({share} * min(height, width))] * 2"
    if preprocessing.values:
        return [_CENTRE_CROP.format(name="levels", crop_size=crop_size), resizing()]
    return ["part = photo", _CENTRE_CROP.format(name="part", crop_size=crop_size), resizing(name="part")]
