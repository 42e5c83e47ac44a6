"""One network for several dense tasks.

The authors run a task-conditional network once for each task. Here the tasks lie one after another in the batch, so a
step has one pass, one compiled graph and one exchange of gradients. The result is the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.building import BackboneSpec, create_backbone
from ssl_models.backbones.swins import SWINS
from ssl_models.core.distributed import all_sum, process_count
from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.loss import dice_loss, dice_sums, task_loss
from ssl_models.methods.multitask.network.decoders import BaseHead, Fusion, GateDecoder, PromptDecoder, TransposeHead
from ssl_models.methods.multitask.network.pyramid import Pyramid
from ssl_models.methods.multitask.network.swin import SwinEncoder
from ssl_models.methods.multitask.spec import NetworkSpec, round_up
from ssl_models.methods.multitask.weighting import WEIGHTINGS
from ssl_models.nn.precision import at_least_float32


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
            self._pyramid = Pyramid(self.backbone, backbone, spec.image_size, spec.whole_patches)
            widths = self._pyramid.widths
        owners, head = ["all"] if spec.conditional else self.tasks, BaseHead if spec.head == "base" else TransposeHead
        self.decoders = nn.ModuleDict({owner: _decoder(widths, spec) for owner in owners})
        self.heads = nn.ModuleDict({task.name: head(spec.decoder_width, task.outputs) for task in spec.tasks})

    @property
    def is_built_for_one_size(self) -> bool:
        """Then other sizes are cut into tiles."""
        return self._pyramid is not None and self._pyramid.tile is not None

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
            decoded = self.decoders["all"](maps, size, tasks, turns).unflatten(0, (len(tasks), -1)).unbind()
        else:
            decoded = [self.decoders[task](maps, size, [task], None) for task in tasks]
        return {
            task: self._in_unit_of_labels(task, self.heads[task](x)) for task, x in zip(tasks, decoded, strict=True)
        }

    def _in_unit_of_labels(self, task: str, output: Tensor) -> Tensor:
        """Half precision cannot hold depths in small units."""
        unit = self.spec.tasks[self.tasks.index(task)].unit
        return output if unit == 1 else at_least_float32(output) * unit


class MultiTask(MultiTaskNetwork):
    """The network with its losses, for training."""

    def __init__(
        self,
        backbone: BackboneSpec,
        spec: NetworkSpec,
        weighting: str = "fixed",
        class_weights: Mapping[str, Sequence[float]] = {},
    ) -> None:
        super().__init__(backbone, spec)
        if self._pyramid is not None:
            self._pyramid.freeze_unused(self.backbone, spec.image_size)
        self.weighting = None if weighting == "fixed" else WEIGHTINGS[weighting](spec.tasks)
        self.needs_whole_batch = weighting == "famo" or any(task.dice for task in spec.tasks)
        self._weighted = tuple(class_weights)
        for name, weights in class_weights.items():
            self.register_buffer(f"class_weights_{name}", torch.tensor(weights), persistent=False)

    def class_weights(self) -> dict[str, Tensor]:
        return {name: getattr(self, f"class_weights_{name}") for name in self._weighted}

    def forward(self, *inputs: Any) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms. `inputs` are those of `embed`."""
        return self.loss(self.embed(*inputs))

    def loss(self, sums: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, from the rows that `embed` gave for a step's micro-batches."""
        with torch.autocast(sums.device.type, enabled=False):
            return self._losses(all_sum(sums.mean(0)) / process_count() if self.needs_whole_batch else sums[0])

    def embed(self, images: Tensor, labels: Mapping[str, Tensor], counts: Tensor, turns: Tensor) -> Tensor:
        """One row: each task's loss, its labelled pixels, and any `dice_sums`. Their mean over a step is the step's.

        `counts` is (T, 2), each task's `count_pixels`, as the mean over all micro-batches of the step.
        """
        outputs, tasks, weights = self.predict(images, self.tasks, turns), self.spec.tasks, self.class_weights()
        with torch.autocast(images.device.type, enabled=False):
            losses = [
                task_loss(task, outputs[task.name], labels[task.name], counts[index], weights.get(task.name))
                for index, task in enumerate(tasks)
            ]
            dice = [dice_sums(outputs[task.name], labels[task.name]) for task in tasks if task.dice]
            return torch.cat([torch.stack(losses), counts[:, 0], *dice])[None]

    def _losses(self, sums: Tensor) -> dict[str, Tensor]:
        tasks = self.spec.tasks
        plain, pixels, *dice = sums.split([len(tasks), len(tasks), *(3 * x.outputs * bool(x.dice) for x in tasks)])
        losses = [
            x + task.dice * dice_loss(own) if task.dice else x for task, x, own in zip(tasks, plain, dice, strict=True)
        ]
        if self.weighting is None:
            loss, logged = torch.stack([task.weight * x for task, x in zip(tasks, losses, strict=True)]).sum(), {}
        else:
            loss, weights = self.weighting(torch.stack(losses), pixels > 0)
            logged = {f"task_weight/{name}": x for name, x in zip(self.tasks, weights, strict=True)}
        named = {f"train/{name}": x for name, x in zip(self.tasks, losses, strict=True)}
        return {"loss": loss, "train/loss_sum": torch.stack(losses).sum(), **named, **logged}


def _decoder(widths: Sequence[int], spec: NetworkSpec) -> nn.Module:
    if spec.decoder == "fusion":
        return Fusion(widths, spec.decoder_width)
    return (PromptDecoder if spec.decoder == "prompt" else GateDecoder)(widths, spec)
