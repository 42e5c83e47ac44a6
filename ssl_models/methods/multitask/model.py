"""One network for several dense tasks.

The authors run a task-conditional network once for each task. Here the tasks lie one after another in the batch, so a
step has one pass, one compiled graph and one exchange of gradients. The result is the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.errors import UserError
from ssl_models.methods.multitask.loss import task_loss
from ssl_models.methods.multitask.network.decoders import BaseHead, Fusion, GateDecoder, PromptDecoder, TransposeHead
from ssl_models.methods.multitask.network.pyramid import Pyramid
from ssl_models.methods.multitask.network.swin import SwinEncoder
from ssl_models.methods.multitask.spec import NetworkSpec, round_up
from ssl_models.nn.backbones import BackboneSpec, create_backbone
from ssl_models.nn.swins import SWINS


class MultiTaskNetwork(nn.Module):
    def __init__(self, backbone: BackboneSpec, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec, self.tasks = spec, tuple(task.name for task in spec.tasks)
        if taken := [name for name in self.tasks if hasattr(nn.ParameterDict(), name) or name == "loss_sum"]:
            raise UserError(f"The name {taken[0]} is reserved. Name the task otherwise, with source={taken[0]}.")
        self.backbone: Any
        if backbone.name in SWINS:
            self.backbone, self._pyramid = SwinEncoder(SWINS[backbone.name], spec, backbone.channels), None
            widths = self.backbone.widths
        else:
            self.backbone = create_backbone(backbone, spec.drop_path)
            self._pyramid = Pyramid(self.backbone, backbone, spec.image_size)
            widths = self._pyramid.widths
        owners, head = ["all"] if spec.conditional else self.tasks, BaseHead if spec.head == "base" else TransposeHead
        self.decoders = nn.ModuleDict({owner: _decoder(widths, spec) for owner in owners})
        self.heads = nn.ModuleDict({task.name: head(spec.decoder_width, task.outputs) for task in spec.tasks})

    def forward(self, images: Tensor, tasks: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Normalised images (B, 3, H, W) of any size -> the raw output (B, K, H, W) of `tasks`, by default of all."""
        tasks = self.tasks if tasks is None else [tasks] if isinstance(tasks, str) else tasks
        if not tasks or set(tasks) - set(self.tasks):
            raise UserError(f"tasks is {list(tasks)}, and this network has: {', '.join(self.tasks)}.")
        height, width = images.shape[2:]
        return self.predict_in_frame(images, (round_up(height), round_up(width)), tasks)

    def predict_in_frame(self, images: Tensor, frame: tuple[int, int], tasks: Sequence[str]) -> dict[str, Tensor]:
        """The images lie in the middle of a `frame` of zeros, which is cut off again."""
        height, width = images.shape[2:]
        top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
        outputs = self.predict(F.pad(images, (left, frame[1] - width - left, top, frame[0] - height - top)), tasks)
        return {task: x[..., top : top + height, left : left + width] for task, x in outputs.items()}

    def predict(self, images: Tensor, tasks: Sequence[str], turns: Tensor | None = None) -> dict[str, Tensor]:
        """The sides of `images` are multiples of 32. `turns` orders the tasks' updates of a shared BatchNorm."""
        maps = self.backbone(images, tasks) if self._pyramid is None else self._pyramid(self.backbone, images)
        size = images.shape[2] // 4, images.shape[3] // 4
        if self.spec.conditional:
            decoded = self.decoders["all"](maps, size, tasks, turns).chunk(len(tasks))
        else:
            decoded = [self.decoders[task](maps, size, [task], None) for task in tasks]
        return {task: self.heads[task](x) for task, x in zip(tasks, decoded, strict=True)}


class MultiTask(MultiTaskNetwork):
    """The network with its losses, for training."""

    def __init__(self, backbone: BackboneSpec, spec: NetworkSpec) -> None:
        super().__init__(backbone, spec)
        if self._pyramid is not None:
            self._pyramid.freeze_unused(self.backbone, spec.image_size)

    def forward(  # type: ignore[override]
        self, images: Tensor, labels: Mapping[str, Tensor], counts: Tensor, turns: Tensor
    ) -> dict[str, Tensor]:
        """`counts` is (T, 2), each task's `count_pixels`, as the mean over all micro-batches of the step."""
        outputs = self.predict(images, self.tasks, turns)
        with torch.autocast(images.device.type, enabled=False):
            losses = [
                task_loss(task, outputs[task.name], labels[task.name], counts[index])
                for index, task in enumerate(self.spec.tasks)
            ]
        return {
            "loss": torch.stack([task.weight * x for task, x in zip(self.spec.tasks, losses, strict=True)]).sum(),
            "train/loss_sum": torch.stack(losses).sum(),
            **{f"train/{name}": loss for name, loss in zip(self.tasks, losses, strict=True)},
        }


def _decoder(widths: Sequence[int], spec: NetworkSpec) -> nn.Module:
    if spec.decoder == "fusion":
        return Fusion(widths, spec.decoder_width)
    return (PromptDecoder if spec.decoder == "prompt" else GateDecoder)(widths, spec)
