"""All that is needed to rebuild a multi-task network, beside its backbone's name. It is stored with the weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ssl_models.dense.tasks import Task

STRIDE = 32
"""The sides of a network's input are multiples of it."""


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """A network's tasks, sizes and parts. `ArchitectureConfig` explains the fields that are also its flags."""

    tasks: tuple[Task, ...]
    image_size: tuple[int, int]
    """The height and width that it is trained at."""
    canvas_size: int
    """Images with a longer side are shrunk."""
    conditional: bool = False
    """Whether it has one decoder that is told the task, in place of one for each task."""
    prompts: int = 0
    adapter: str = "none"
    down_ratio: int = 4
    reduction_ratio: int = 2
    drop_path: float = 0.0
    """The probability that a sample skips a branch of the encoder's last block."""
    decoder: str = "fusion"
    decoder_width: int = 96
    decoder_prompts: int = 0
    decoder_depths: tuple[int, ...] = (2, 2)
    decoder_heads: tuple[int, ...] = (6, 3)
    decoder_window: int = 7
    decoder_mlp_ratio: float = 4.0
    decoder_drop_path: float = 0.1
    decoder_dropout: float = 0.0
    decoder_attention_dropout: float = 0.0
    task_vector_size: int = 64
    task_map_channels: int = 16
    head: str = "transpose"
    task_statistics: bool = False
    """Whether the one decoder's BatchNorm keeps running statistics for each task."""
    whole_patches: bool = False
    """Whether images are resized to a whole number of a ViT's patches, and its maps then cut off exactly."""
    encoder_zoom: float | None = None
    """For a ViT that takes images whole, the factor by which they are enlarged for it. None for other encoders."""

    @property
    def has_plain_encoder(self) -> bool:
        """Whether the encoder has neither prompts nor adapters, and so gives all tasks the same maps."""
        return not self.prompts and self.adapter == "none"

    def to_json(self) -> dict[str, Any]:
        """Return the form in which it is stored."""
        return asdict(self) | {"tasks": tuple(task.to_json() for task in self.tasks)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "NetworkSpec":
        """Read what `to_json` gave, after JSON has made lists of its tuples."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
        }
        fields["tasks"] = tuple(map(Task.from_json, stored["tasks"]))
        return cls(**fields)

    def frame(self, height: int, width: int) -> tuple[int, int]:
        """Return the size that a scored image is padded to: the trained one, or as little more as holds the image."""
        return max(self.image_size[0], round_up(height)), max(self.image_size[1], round_up(width))


def round_up(length: int) -> int:
    """Round up to a multiple of `STRIDE`, without dividing a negative number, which ONNX rounds the other way."""
    return (length + STRIDE - 1) // STRIDE * STRIDE
