"""The lines of an export's snippet that go from a raw image to the pixels that the network is given."""

from functools import partial

from ssl_models.core.preprocessing import Preprocessing, ValueMap
from ssl_models.data.pixels.stretching import NEAR, TAIL, THINNED_SIDE

_PHOTO = "{name} = np.random.default_rng(0).integers(0, 256, {shape}, np.uint8)  # Your image."
_STORED = """
low, high, mean = np.array([{low}, {high}, {mean}])
stored = np.random.default_rng(0).uniform(min(low), max(high), {shape})  # Your image as stored, with its bands last.
values = stored[..., {bands}]
values = np.where((abs(values) <= 1e30){conditions}, values, np.nan)  # Treat a file's own no-data value so too.
"""
_OWN_RANGE = f"""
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
_CENTRE = """
height, width = {name}.shape[:2]
kept_height, kept_width = {kept}  # Only the centre is shown to the network.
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
    shape = (size[0] * 5 // 4, size[1] * 2) if fits_image else size
    if values:
        parts = _mapping(values, shape)
    else:
        parts = [_PHOTO.format(name=raw_name(preprocessing, fits_image), shape=(*shape, 3))]
    if fits_image:
        parts += _fitting(preprocessing, size)
    return "\n".join(part.strip() for part in parts)


def raw_name(preprocessing: Preprocessing, fits_image: bool) -> str:
    """Return the name of the image that the code starts from."""
    if preprocessing.values:
        return "stored"
    return "photo" if fits_image else "rgb"


def _mapping(values: ValueMap, shape: tuple[int, int]) -> list[str]:
    conditions = "" if values.nodata is None else f" & (values != {values.nodata})"
    if values.has_opacity:
        conditions += " & (stored[..., -1:] != 0)"
    stored = _STORED.format(
        low=list(values.low),
        high=list(values.high),
        mean=list(values.mean),
        shape=(*shape, values.stored_bands or max(values.bands)),
        bands=[band - 1 for band in values.bands],
        conditions=conditions,
    )
    if not values.scales_each_file:
        return [stored, _LEVELS]
    axes = None if values.is_colour else (0, 1)
    return [stored, _OWN_RANGE.format(axes=axes, usual_range=list(map(list, values.usual_range))), _LEVELS]


def _fitting(preprocessing: Preprocessing, size: tuple[int, int]) -> list[str]:
    kernel = f"Image.Resampling.{preprocessing.interpolation.upper()}"
    template = _RESIZED_LEVELS if preprocessing.values else _RESIZED_PHOTO
    resizing = partial(template.format, height=size[0], width=size[1], kernel=kernel)
    share = preprocessing.crop_share
    if preprocessing.crop_mode == "squash" and share == 1:
        return [resizing(name="photo")]
    if preprocessing.crop_mode == "squash":
        kept = f"round({share} * height), round({share} * width)"
    else:
        kept = f"[round({share} * min(height, width))] * 2"
    if preprocessing.values:
        return [_CENTRE.format(name="levels", kept=kept), resizing()]
    return ["part = photo", _CENTRE.format(name="part", kept=kept), resizing(name="part")]
