"""A batch of predictions, as the scores and the pictures take it."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ssl_models.dense.data.views import View
from ssl_models.dense.tasks import Task


@dataclass(frozen=True)
class Predicted:
    """A batch of images that are padded to one size, with their labels and the network's outputs."""

    indices: list[int]
    """Each image's index in the set."""
    shapes: list[tuple[int, int]]
    """Each image's height and width without its padding."""
    view: View
    outputs: dict[str, Tensor]
    """Each task's raw (B, K, H, W) output."""

    def unpadded(self, maps: Tensor, member: int) -> Tensor:
        """Cut the (C, h, w) map of one member of the batch out of padded (B, C, H, W) maps."""
        height, width = self.shapes[member]
        top = (maps.shape[2] - height) // 2
        left = (maps.shape[3] - width) // 2
        return maps[member, :, top : top + height, left : left + width]

    def each_image(self, task: Task) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each image's index, output and label for a task. The two maps are padded batches of one."""
        outputs = self.outputs[task.name].split(1)
        labels = self.view.labels[task.name].split(1)
        return zip(self.indices, outputs, labels, strict=True)
