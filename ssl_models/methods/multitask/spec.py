"""All that is needed to rebuild a multi-task network, beside its backbone's name. Stored with its weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ssl_models.dense.tasks import Task

STRIDE = 32
"""The sides of a network's input are multiples of it."""


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    tasks: tuple[Task, ...]
    image_size: tuple[int, int]
    """The height and width that it is trained at."""
    canvas_size: int
    """Images with a longer side are shrunk."""
    conditional: bool = False
    """One decoder that is told the task, in place of one for each task."""
    prompts: int = 0
    adapter: str = "none"
    down_ratio: int = 4
    reduction_ratio: int = 2
    drop_path: float = 0.0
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

    @property
    def has_plain_encoder(self) -> bool:
        return not self.prompts and self.adapter == "none"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"tasks": tuple(task.to_json() for task in self.tasks)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "NetworkSpec":
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        return cls(**{**values, "tasks": tuple(map(Task.from_json, stored["tasks"]))})

    def frame(self, height: int, width: int) -> tuple[int, int]:
        """The size that an image is padded to when it is scored: the trained one, or as little more as holds it."""
        return max(self.image_size[0], round_up(height)), max(self.image_size[1], round_up(width))


def round_up(length: int) -> int:
    """Without dividing a negative number, which ONNX rounds the other way."""
    return (length + STRIDE - 1) // STRIDE * STRIDE


def usual_decoder_heads(width: int) -> tuple[int, int]:
    """The paper's 6 and 3 do not divide Swin-B's 128. Then the heads are as wide as they are in Swin-T."""
    return (6, 3) if width % 6 == 0 else (max(width // 16, 1), max(width // 32, 1))
