"""An image and its labels, zoomed, cropped, flipped and padded together on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import uniform
from ssl_models.data.pixels.levels import TOP_LEVEL
from ssl_models.data.views.colour import gain_and_offset
from ssl_models.data.views.random_views import Standardize
from ssl_models.dense.data import colour
from ssl_models.dense.data.reader import DenseBatch
from ssl_models.dense.tasks import Task

_LARGEST_CHANGE = 0.2
"""Of a channel's gain, and of its offset in standard deviations."""


class View(NamedTuple):
    images: Tensor
    """(B, channels, H, W), normalised, with zeros as padding."""
    labels: dict[str, Tensor]
    """Each (B, 1 or 3, H, W), with NaN where it is unknown."""


class _Places(NamedTuple):
    """A row for each image."""

    starts: Tensor
    """In the batch's flat pixels."""
    widths: Tensor
    spans: Tensor
    zooms: Tensor
    flipped: Tensor

    @classmethod
    def of(cls, batch: DenseBatch) -> "_Places":
        areas = batch.sizes[:, 0] * batch.sizes[:, 1]
        return cls(areas.cumsum(0) - areas, batch.sizes[:, 1], batch.spans, batch.zooms, batch.flipped)


class _Axis(NamedTuple):
    """Each is (B, length): where the pixels along one axis of a view come from."""

    inside: Tensor
    nearest: Tensor
    low: Tensor
    high: Tensor
    share: Tensor
    """Of `high` in the interpolation, out of `whole`."""
    whole: Tensor


class DenseViews(nn.Module):
    """The arithmetic is in integers, so a view is the same on any device, compiled or not."""

    def __init__(
        self, tasks: Sequence[Task], preprocessing: Preprocessing, size: tuple[int, int], colour_probability: float = 0
    ) -> None:
        super().__init__()
        self.tasks, self.size, self.colour_probability = tasks, size, colour_probability
        self.standardize = Standardize(preprocessing)
        self._render: Callable[..., View] = self.render

    def compile_rendering(self, **options: Any) -> None:
        """`options` go to `torch.compile`."""
        self._render = torch.compile(self.render, **options)

    @torch.no_grad()
    def forward(self, batch: DenseBatch) -> View:
        """For training."""
        slots = colour.SLOTS if batch.dtype == torch.uint8 else 1 + 2 * batch.channels
        pixels, numbers = batch.flat(), uniform(batch.keys, 0, slots)
        for flat in (pixels, batch.labels):
            torch._dynamo.maybe_mark_dynamic(flat, 0)
        return self._render(
            pixels, batch.labels, _Places.of(batch), self.size, numbers if self.colour_probability else None
        )

    def whole(self, batch: DenseBatch, members: Sequence[int], frame: tuple[int, int]) -> View:
        """Some of a batch's images with their colours unchanged, each in the middle of a `frame`."""
        places = _Places(*(torch.stack([rows[member] for member in members]) for rows in _Places.of(batch)))
        return self.render(batch.flat(), batch.labels, places, frame, None)

    def render(
        self, pixels: Tensor, labels: Tensor, places: _Places, frame: tuple[int, int], numbers: Tensor | None
    ) -> View:
        starts, widths, spans, zooms, flipped = places
        rows, columns = _axis(spans[:, 0], frame[0], torch.zeros_like(flipped)), _axis(spans[:, 1], frame[1], flipped)

        def at(flat: Tensor, row: Tensor, column: Tensor) -> Tensor:
            return flat[(starts[:, None] + row * widths[:, None])[:, :, None] + column[:, None]]  # (B, H, W, C)

        def along(row: Tensor) -> Tensor:
            share, whole = columns.share[:, None, :, None], columns.whole[:, None, :, None]
            return at(pixels, row, columns.low) * (whole - share) + at(pixels, row, columns.high) * share

        share, whole = rows.share[:, :, None, None], rows.whole[:, :, None, None]
        total, parts = (
            along(rows.low) * (whole - share) + along(rows.high) * share,
            whole * columns.whole[:, None, :, None],
        )
        if pixels.dtype == torch.int16:  # The colour changes work in 8-bit steps, which would lose the other bits.
            images = self.standardize((total / parts * (255 / TOP_LEVEL)).permute(0, 3, 1, 2))
            if numbers is not None:
                amounts = _LARGEST_CHANGE * (2 * numbers[:, 1:] - 1) * (numbers[:, :1] < self.colour_probability)
                images = gain_and_offset(images, amounts)
        else:
            levels = (
                total / parts
                if numbers is None
                else colour.distort((total // parts).int(), numbers, self.colour_probability)
            )
            images = self.standardize(levels.permute(0, 3, 1, 2))
        inside = (rows.inside[:, :, None] & columns.inside[:, None])[:, None]
        images = images.where(inside, 0)
        maps = at(labels, rows.nearest, columns.nearest).permute(0, 3, 1, 2).where(inside, torch.nan)
        split = maps.split([task.label_channels for task in self.tasks], 1)
        return View(
            images, {task.name: _moved(task, x, zooms, flipped) for task, x in zip(self.tasks, split, strict=True)}
        )


def _axis(spans: Tensor, frame: int, flipped: Tensor) -> _Axis:
    """OpenCV's linear and nearest resizing, neither of which is antialiased."""
    source, zoomed, offset, length, first = spans[..., None].unbind(1)
    place = torch.arange(frame, device=spans.device) - (frame - length) // 2
    inside, place = (place >= 0) & (place < length), place.clamp(min=0).minimum(length - 1)
    place = offset + torch.where(flipped[:, None], length - 1 - place, place)
    centre, whole = ((2 * place + 1) * source - zoomed).clamp(min=0), 2 * zoomed
    low = centre // whole
    high = (low + 1).minimum(source - 1)
    return _Axis(inside, place * source // zoomed - first, low - first, high - first, centre - low * whole, whole)


def _moved(task: Task, label: Tensor, zooms: Tensor, flipped: Tensor) -> Tensor:
    """What a view changes in a label's values."""
    if task.kind == "depth":
        return label / zooms[:, None, None, None]
    if task.kind == "normals":
        mirrored = flipped[:, None] & (torch.arange(3, device=label.device) == 0)
        return torch.where(mirrored[:, :, None, None], -label, label)
    if task.kind == "parts":  # Background alone means that nobody's parts were labelled.
        return label.where((label > 0).flatten(1).any(1)[:, None, None, None], torch.nan)
    return label
