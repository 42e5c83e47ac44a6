"""What retrieval and search need of a trained video encoder. The caller loads one and passes it in."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from ssl_models.video.features.packing import Packed
from ssl_models.video.features.videos import Videos


class EncoderSettings(Protocol):
    """A dataclass of an encoder's settings. With its weights, they name the folder in which its outputs are kept."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def keeps_time(self) -> bool:
        """Whether `Encoder.rows` gives a row for each frame."""

    @property
    def clusters(self) -> int:
        """How many rows it gives for each video otherwise."""


class Encoder(Protocol):
    """A `torch.nn.Module` that turns frame features into a vector for each video, and into rows to compare."""

    @property
    def spec(self) -> EncoderSettings: ...

    def contextualize(self, packed: Packed) -> Tensor:
        """Return the context that `pool` and `rows` both start from."""

    def pool(self, context: Tensor, packed: Packed) -> Tensor:
        """Return a (B, D) unit vector for each video."""

    def rows(self, context: Tensor) -> Tensor:
        """Return the (N, D) unit rows of one video after another."""

    def state_dict(self) -> dict[str, Any]: ...

    def to(self, device: torch.device) -> Self: ...


EncoderLoader = Callable[[Videos], Encoder]
"""Loads an encoder for the given videos, and raises `UserError` if it was trained on other features."""
