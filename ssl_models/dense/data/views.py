"""An image and its labels, zoomed, cropped, flipped and padded together on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import uniform
from ssl_models.data.pixels.levels import TOP_LEVEL
from ssl_models.data.views.colour import gain_and_offset
from ssl_models.data.views.standardize import Standardize
from ssl_models.dense.data import colour
from ssl_models.dense.data.reader import DenseBatch
from ssl_models.dense.tasks import Task

_LARGEST_CHANGE = 0.2
"""For images of more than 8 bits: the largest change of a channel's gain, and of its offset in standard deviations."""


class View(NamedTuple):
    """A batch as the network and the losses take it."""

    images: Tensor
    """(B, channels, H, W), normalised, with zeros as padding."""
    labels: dict[str, Tensor]
    """By the tasks' names, each (B, 1 or 3, H, W), with NaN where it is unknown."""


class _Geometry(NamedTuple):
    """Where each image of a batch is, and how it is cropped. Each tensor has a row for each image."""

    starts: Tensor
    """The index of the image's first pixel among the batch's flat pixels."""
    widths: Tensor
    spans: Tensor
    zooms: Tensor
    flipped: Tensor

    @classmethod
    def of(cls, batch: DenseBatch) -> "_Geometry":
        areas = batch.sizes[:, 0] * batch.sizes[:, 1]
        return cls(areas.cumsum(0) - areas, batch.sizes[:, 1], batch.spans, batch.zooms, batch.flipped)


class _Axis(NamedTuple):
    """Where the pixels along one axis of each view come from. The tensors are (B, the frame's length)."""

    inside: Tensor
    """False for padding."""
    nearest: Tensor
    """The source pixel for labels."""
    low: Tensor
    high: Tensor
    """With `low`, the two source pixels that an image is interpolated between."""
    high_weight: Tensor
    total_weight: Tensor
    """(B, 1): the sum of the weights of `low` and `high`."""


class DenseViews(nn.Module):
    """Renders the views of a `DenseBatch`.

    The arithmetic is in integers, so a view is the same on any device, compiled or not.

    Args:
        tasks: The tasks, in the order of their channels in the batch's labels.
        preprocessing: Gives the mean and the standard deviation by which the images are standardised.
        size: The height and width of a training view, in pixels.
        colour_probability: How likely a training view's colours are to be changed. With 0, they never are.
    """

    def __init__(
        self, tasks: Sequence[Task], preprocessing: Preprocessing, size: tuple[int, int], colour_probability: float = 0
    ) -> None:
        super().__init__()
        self.tasks = tasks
        self.size = size
        self.colour_probability = colour_probability
        self.standardize = Standardize(preprocessing)
        self._render: Callable[..., View] = self.render

    def compile_rendering(self, **options: Any) -> None:
        """Compile the rendering of training views. `options` go to `torch.compile`."""
        self._render = torch.compile(self.render, **options)

    @torch.no_grad()
    def forward(self, batch: DenseBatch) -> View:
        """Return the training views of a batch, with random colour changes."""
        # Deeper images take one number for whether they change, and a gain and an offset for each channel.
        slots = colour.SLOTS if batch.dtype == torch.uint8 else 1 + 2 * batch.channels
        pixels = batch.flat()
        numbers = uniform(batch.keys, 0, slots)
        for flat in (pixels, batch.labels):
            torch._dynamo.maybe_mark_dynamic(flat, 0)
        colour_numbers = numbers if self.colour_probability else None
        return self._render(pixels, batch.labels, _Geometry.of(batch), self.size, colour_numbers)

    def whole(self, batch: DenseBatch, members: Sequence[int], frame: tuple[int, int]) -> View:
        """Return the batch's images with the indices `members`, each in the middle of a `frame`, colours unchanged."""
        fields = [torch.stack([field[member] for member in members]) for field in _Geometry.of(batch)]
        return self.render(batch.flat(), batch.labels, _Geometry(*fields), frame, None)

    def render(
        self, pixels: Tensor, labels: Tensor, geometry: _Geometry, frame: tuple[int, int], numbers: Tensor | None
    ) -> View:
        """Render views of the `frame`'s height and width from flat (N, channels) pixels and (N, L) labels.

        `numbers` are each image's draws for its colour changes, or None for no changes.
        """
        rows = _axis(geometry.spans[:, 0], frame[0], torch.zeros_like(geometry.flipped))
        columns = _axis(geometry.spans[:, 1], frame[1], geometry.flipped)

        weighted_sums, total_weights = _interpolate(pixels, geometry, rows, columns)
        if pixels.dtype == torch.int16:
            images = self._finish_deep_images(weighted_sums / total_weights, numbers)
        elif numbers is None:
            images = self.standardize((weighted_sums / total_weights).permute(0, 3, 1, 2))
        else:
            levels = colour.distort((weighted_sums // total_weights).int(), numbers, self.colour_probability)
            images = self.standardize(levels.permute(0, 3, 1, 2))

        inside = (rows.inside[:, :, None] & columns.inside[:, None])[:, None]  # (B, 1, H, W)
        images = images.where(inside, 0)
        maps = _gather(labels, geometry, rows.nearest, columns.nearest).permute(0, 3, 1, 2).where(inside, torch.nan)
        task_maps = maps.split([task.label_channels for task in self.tasks], 1)
        view_labels = {
            task.name: _label_in_view(task, label, geometry) for task, label in zip(self.tasks, task_maps, strict=True)
        }
        return View(images, view_labels)

    def _finish_deep_images(self, levels: Tensor, numbers: Tensor | None) -> Tensor:
        """Standardise (B, H, W, channels) levels of more than 8 bits, and change each channel's gain and offset.

        The usual colour changes work in 8-bit steps, which would lose the other bits.
        """
        images = self.standardize((levels * (255 / TOP_LEVEL)).permute(0, 3, 1, 2))
        if numbers is None:
            return images
        amounts = _LARGEST_CHANGE * (2 * numbers[:, 1:] - 1)
        is_changed = numbers[:, :1] < self.colour_probability
        return gain_and_offset(images, amounts * is_changed)


def _axis(spans: Tensor, frame_length: int, flipped: Tensor) -> _Axis:
    """Map one axis of the views to their sources: linearly and without antialiasing, and labels as `CropSpan` does."""
    source, zoomed, offset, length, is_centred, first_packed = spans[..., None].unbind(1)
    in_crop = torch.arange(frame_length, device=spans.device) - (frame_length - length) // 2
    inside = (in_crop >= 0) & (in_crop < length)
    in_crop = in_crop.clamp(min=0).minimum(length - 1)
    in_zoomed = offset + torch.where(flipped[:, None], length - 1 - in_crop, in_crop)

    # A pixel's centre lies at (in_zoomed + 0.5) * source / zoomed - 0.5, which is `centre / total_weight`.
    centre = ((2 * in_zoomed + 1) * source - zoomed).clamp(min=0)
    total_weight = 2 * zoomed
    low = centre // total_weight
    high = (low + 1).minimum(source - 1)
    return _Axis(
        inside=inside,
        nearest=(2 * in_zoomed + is_centred) * source // (2 * zoomed) - first_packed,
        low=low - first_packed,
        high=high - first_packed,
        high_weight=centre - low * total_weight,
        total_weight=total_weight,
    )


def _gather(flat: Tensor, geometry: _Geometry, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the (B, H, W, C) values of flat (N, C) pixels at each image's (B, H) rows and (B, W) columns."""
    row_starts = geometry.starts[:, None] + rows * geometry.widths[:, None]
    return flat[row_starts[:, :, None] + columns[:, None]]


def _interpolate(pixels: Tensor, geometry: _Geometry, rows: _Axis, columns: _Axis) -> tuple[Tensor, Tensor]:
    """Return the bilinear views as integer fractions: (B, H, W, C) weighted sums, and (B, 1, 1, 1) total weights."""

    def along_columns(source_rows: Tensor) -> Tensor:
        right_weight = columns.high_weight[:, None, :, None]
        total = columns.total_weight[:, None, :, None]
        left = _gather(pixels, geometry, source_rows, columns.low) * (total - right_weight)
        right = _gather(pixels, geometry, source_rows, columns.high) * right_weight
        return left + right

    bottom_weight = rows.high_weight[:, :, None, None]
    row_total = rows.total_weight[:, :, None, None]
    top = along_columns(rows.low) * (row_total - bottom_weight)
    bottom = along_columns(rows.high) * bottom_weight
    return top + bottom, row_total * columns.total_weight[:, None, :, None]


def _label_in_view(task: Task, label: Tensor, geometry: _Geometry) -> Tensor:
    """Return a (B, C, H, W) label with the changes that zooming, flipping and cropping make to its values."""
    if task.kind == "depth":
        return label / geometry.zooms[:, None, None, None]
    if task.kind == "normals":
        is_x = torch.arange(3, device=label.device) == 0
        is_mirrored = geometry.flipped[:, None] & is_x
        return torch.where(is_mirrored[:, :, None, None], -label, label)
    if task.kind == "parts":  # Background alone means that nobody's parts were labelled.
        shows_a_part = (label > 0).flatten(1).any(1)
        return label.where(shows_a_part[:, None, None, None], torch.nan)
    return label
