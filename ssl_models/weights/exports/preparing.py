"""The lines of an export's snippet that go from a raw image to the pixels that the network is given."""

from functools import partial

from ssl_models.core.preprocessing import Preprocessing, ValueMap
from ssl_models.data.stretching import NEAR, TAIL, THINNED_SIDE
from ssl_models.data.volumes.cuts import DIRECTIONS, THICK
from ssl_models.data.volumes.opened import VOXELS_SAMPLED

_PHOTO = "{name} = np.random.default_rng(0).integers(0, 256, {shape}, np.uint8)  # Your image."
_MAPPING = "low, high, mean = np.array([{low}, {high}, {mean}])"
_STORED_VALUES = """
stored = np.random.default_rng(0).uniform(min(low), max(high), {shape})  # Your image as stored, with its bands last.
values = stored[..., {bands}]
"""
_SLICES_OF_A_SCAN = f"""
voxels = np.random.default_rng(0).uniform(min(low), max(high), {{shape}})
scan = nibabel.Nifti1Image(voxels, np.eye(4))  # Your scan, from nibabel.load.
voxels = scan.get_fdata().reshape((*scan.shape, 1)[:3])
stored_axes = nibabel.io_orientation(scan.affine)
spacings = nibabel.affines.voxel_sizes(scan.affine)
plane = 2  # Slices are axial, unless the scan was made in thick ones of another plane.
if 1 in voxels.shape:
    plane = int(stored_axes[voxels.shape.index(1), 0])
elif spacings.max() > {THICK} * np.median(spacings):
    plane = int(stored_axes[spacings.argmax(), 0])
viewed_axes = nibabel.orientations.axcodes2ornt({["".join(axes) for axes in DIRECTIONS.values()]}[plane])
slices = nibabel.apply_orientation(voxels, nibabel.orientations.ornt_transform(stored_axes, viewed_axes))
# With viewed_axes and stored_axes swapped, that call turns the stacked results of all slices back.
values = slices[..., None]
"""
_WITHOUT_UNKNOWN_VALUES = "values = np.where({is_known}, values, np.nan)  # Treat a file's own no-data value so too."
_SAMPLE_OF_AN_IMAGE = f"""
step = 1 + max(values.shape[:2]) // {THINNED_SIDE}  # Each image is scaled by its own range, but for a few hot pixels.
sample = values[::step, ::step]
"""
_SAMPLE_OF_A_SCAN = f"""
step = 1 + int((values.size / {VOXELS_SAMPLED}) ** (1 / 3))  # Each scan is scaled by its range, but for a few voxels.
sample = values[::step, ::step, ::step]
"""
_SCALING_BY_OWN_RANGE = f"""
lowest, first, last, highest = np.nanquantile(sample, [0, {TAIL}, {1 - TAIL}, 1], axis={{axes}})
margin = np.where(last > first, {NEAR} * (last - first), np.inf)
lowest, highest = np.maximum(lowest, first - margin), np.minimum(highest, last + margin)
start, end = np.array({{usual_range}})
values = start + (end - start) * (values - lowest) / np.where(highest > lowest, highest - lowest, 1)
"""
_ONE_SLICE = """
whole_scan = values
index = len(slices) // 2  # Repeat the rest for each slice.
values = np.dstack(whole_scan[np.clip(index + np.array({offsets}), 0, len(slices) - 1), ..., 0])
"""
_EXAMPLE_SLICES = 3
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


def takes_scans(preprocessing: Preprocessing) -> bool:
    """Return whether the code starts from a NIfTI file, for which it needs nibabel.

    A scan has one band. A network for volumes that went on to learn from files with more starts from such a file.
    """
    values = preprocessing.values
    return values is not None and values.is_for_volumes and _stored_bands(values) == 1


def preparing_code(preprocessing: Preprocessing, size: tuple[int, int], fits_image: bool) -> str:
    """Return code that ends with `rgb` or, for a mapping of values, with `levels`: (H, W, channels) in 0..255.

    With `fits_image` it starts from an image of another shape, which it crops and resizes as `preprocessing` says.
    """
    values = preprocessing.values
    # An image that is larger, and not square, puts both the crop and the resizing to the test.
    shape = (size[0] * 5 // 4, size[1] * 2) if fits_image else size
    if values:
        mapping = _MAPPING.format(low=list(values.low), high=list(values.high), mean=list(values.mean))
        reading = _scan_code(values, shape) if takes_scans(preprocessing) else _image_code(values, shape)
        parts = [mapping, *reading, _LEVELS]
    else:
        parts = [_PHOTO.format(name=raw_name(preprocessing, fits_image), shape=(*shape, 3))]
    if fits_image:
        parts += _cropping_and_resizing_code(preprocessing, size)
    return "\n".join(part.strip() for part in parts)


def raw_name(preprocessing: Preprocessing, fits_image: bool) -> str:
    """Return the name of the image, or the slices, that the code starts from."""
    if preprocessing.values:
        return "slices" if takes_scans(preprocessing) else "stored"
    return "photo" if fits_image else "rgb"


def _stored_bands(values: ValueMap) -> int:
    """Return the fewest bands that a file needs for this mapping."""
    return values.stored_bands or max(values.bands)


def _image_code(values: ValueMap, shape: tuple[int, int]) -> list[str]:
    """Return the pieces of code that lead from a file's `stored` values to the (H, W, channels) `values`."""
    stored_shape = (*shape, _stored_bands(values))
    parts = [_STORED_VALUES.format(shape=stored_shape, bands=[band - 1 for band in values.bands])]
    parts.append(_unknown_values_code(values))
    if values.scales_each_file:
        axes = None if values.is_colour else (0, 1)  # Colours share one range, and other bands each have theirs.
        parts += [_SAMPLE_OF_AN_IMAGE, _scaling_code(values, axes)]
    return parts


def _scan_code(values: ValueMap, shape: tuple[int, int]) -> list[str]:
    """Return the pieces of code that lead from a NIfTI `scan` to the (H, W, channels) `values` of its middle slice."""
    height, width = shape
    parts = [_SLICES_OF_A_SCAN.format(shape=(width, height, _EXAMPLE_SLICES))]
    parts.append(_unknown_values_code(values))
    offsets = [-1, 0, 1] if values.has_neighbours else [0] * len(values.bands)
    one_slice = _ONE_SLICE.format(offsets=offsets)
    if values.scales_each_file:
        return [*parts, _SAMPLE_OF_A_SCAN, one_slice, _scaling_code(values, axes=None)]
    return [*parts, one_slice]


def _scaling_code(values: ValueMap, axes: tuple[int, int] | None) -> str:
    """Return the lines that stretch the range of `sample` along `axes` to each channel's usual range."""
    usual_range = [list(limits) for limits in values.usual_range]
    return _SCALING_BY_OWN_RANGE.format(axes=axes, usual_range=usual_range)


def _unknown_values_code(values: ValueMap) -> str:
    """Return the line that puts NaN where `values` have no data."""
    conditions = ["(abs(values) <= 1e30)"]
    if values.nodata is not None:
        conditions.append(f"(values != {values.nodata})")
    if values.has_opacity:
        conditions.append("(stored[..., -1:] != 0)")
    return _WITHOUT_UNKNOWN_VALUES.format(is_known=" & ".join(conditions))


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
