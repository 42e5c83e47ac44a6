"""One network for several dense tasks.

The authors run a task-conditional network once for each task. Here the tasks lie one after another in the batch, so a
step has one pass, one compiled graph and one exchange of gradients. The result is the same.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SWINS
from ssl_models.core.distributed import all_sum, process_count
from ssl_models.core.errors import UserError
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.loss import DICE_SUMS_PER_CLASS, dice_loss, dice_sums, task_loss
from ssl_models.methods.multitask.network.decoders import Fusion, GateDecoder, PromptDecoder
from ssl_models.methods.multitask.network.detail import DetailEncoder, DetailHead
from ssl_models.methods.multitask.network.heads import DECODER_STRIDE, BaseHead, TransposeHead
from ssl_models.methods.multitask.network.patch_maps import PatchMaps
from ssl_models.methods.multitask.network.pyramid import Pyramid
from ssl_models.methods.multitask.network.swin import SwinEncoder
from ssl_models.methods.multitask.spec import NetworkSpec, round_up
from ssl_models.methods.multitask.weighting import WEIGHTINGS
from ssl_models.nn.precision import at_least_float32

_SHARED_DECODER = "all"
"""The name of a task-conditional network's one decoder."""
_HEADS = {"base": BaseHead, "transpose": TransposeHead}


class MultiTaskNetwork(nn.Module):
    """An encoder, one decoder or one for each task, and a head for each task. `tasks` holds the tasks' names."""

    def __init__(self, backbone: BackboneSpec, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.tasks = tuple(task.name for task in spec.tasks)
        _refuse_reserved_names(self.tasks)

        self.backbone: Any
        self._pyramid: Pyramid | PatchMaps | None
        if backbone.name in SWINS:
            self.backbone = SwinEncoder(SWINS[backbone.name], spec, backbone.channels)
            self._pyramid = None
            widths = self.backbone.widths
        else:
            self.backbone = create_backbone(backbone, spec.drop_path)
            if spec.encoder_zoom is None:
                self._pyramid = Pyramid(self.backbone, backbone, spec.image_size, spec.whole_patches)
            else:
                self._pyramid = PatchMaps(self.backbone, spec.encoder_zoom)
            widths = self._pyramid.widths

        decoder_names = [_SHARED_DECODER] if spec.conditional else self.tasks
        self.decoders = nn.ModuleDict({name: _make_decoder(widths, spec) for name in decoder_names})
        self.details = DetailEncoder(backbone.channels) if spec.head == "detail" else None
        head_class = partial(DetailHead, channels=backbone.channels) if self.details else _HEADS[spec.head]
        self.heads = nn.ModuleDict({task.name: head_class(spec.decoder_width, task.outputs) for task in spec.tasks})

    @property
    def has_patch_positions(self) -> bool:
        """Whether the backbone has positions for one size. They are resized for others, or those are cut into tiles."""
        return isinstance(self._pyramid, PatchMaps) or (self._pyramid is not None and self._pyramid.tile is not None)

    def forward(self, images: Tensor, tasks: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Return the raw (B, K, H, W) output of `tasks`, or of all, for normalised (B, C, H, W) images of any size."""
        if tasks is None:
            tasks = self.tasks
        elif isinstance(tasks, str):
            tasks = [tasks]
        if not tasks or set(tasks) - set(self.tasks):
            raise UserError(f"tasks is {list(tasks)}, and this network has: {', '.join(self.tasks)}.")
        height, width = images.shape[2:]
        return self.predict_in_frame(images, (round_up(height), round_up(width)), tasks)

    def predict_in_frame(self, images: Tensor, frame: tuple[int, int], tasks: Sequence[str]) -> dict[str, Tensor]:
        """Predict with the images in the middle of zeros of the height and width `frame`, and cut that off again."""
        height, width = images.shape[2:]
        top = (frame[0] - height) // 2
        left = (frame[1] - width) // 2
        padded = F.pad(images, (left, frame[1] - width - left, top, frame[0] - height - top))
        outputs = self.predict(padded, tasks)
        return {task: output[..., top : top + height, left : left + width] for task, output in outputs.items()}

    def predict(self, images: Tensor, tasks: Sequence[str], turns: Tensor | None = None) -> dict[str, Tensor]:
        """Return each task's raw (B, K, H, W) output for images whose sides are multiples of 32.

        `turns` is (T,), each task's position in the order in which they update a shared BatchNorm.
        """
        maps = self.backbone(images, tasks) if self._pyramid is None else self._pyramid(self.backbone, images)
        size = (images.shape[2] // DECODER_STRIDE, images.shape[3] // DECODER_STRIDE)
        if self.spec.conditional:
            all_features = self.decoders[_SHARED_DECODER](maps, size, tasks, turns)  # (T * B, h, w, D)
            task_features = all_features.unflatten(0, (len(tasks), -1)).unbind()
        else:
            task_features = [self.decoders[task](maps, size, [task], None) for task in tasks]
        further_inputs = () if self.details is None else (self.details(images),)
        return {
            task: self._in_unit_of_labels(task, self.heads[task](features, *further_inputs))
            for task, features in zip(tasks, task_features, strict=True)
        }

    def _in_unit_of_labels(self, task: str, output: Tensor) -> Tensor:
        """Scale a head's output by its task's unit, in float32: half precision cannot hold depths in small units."""
        unit = self.spec.tasks[self.tasks.index(task)].unit
        return output if unit == 1 else at_least_float32(output) * unit


class MultiTask(MultiTaskNetwork):
    """The network with its losses, for training.

    For a loss of your own, subclass it and give the subclass to `build_multitask`. Override `task_loss` to change what
    one task's output costs, or `loss` to change how the tasks' losses add up.

    Args:
        backbone: The encoder to build.
        spec: The tasks, and the parts around the encoder.
        weighting: "fixed" for each task's own weight, "uncertainty" or "famo".
        class_weights: By a task's name, a factor for the pixels of each of its classes.
    """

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
        # These two losses are no mean over micro-batches, so they need the sums of all before any backward pass.
        self.needs_whole_batch = weighting == "famo" or any(task.dice for task in spec.tasks)
        self._tasks_with_class_weights = tuple(class_weights)
        for name, weights in class_weights.items():
            self.register_buffer(f"class_weights_{name}", torch.tensor(weights), persistent=False)

    def class_weights(self) -> dict[str, Tensor]:
        """Return the (K,) class weights of each task that has any, on the model's device."""
        return {name: getattr(self, f"class_weights_{name}") for name in self._tasks_with_class_weights}

    def forward(self, *inputs: Any) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms. `inputs` are those of `embed`."""
        return self.loss(self.embed(*inputs))

    def embed(self, images: Tensor, labels: Mapping[str, Tensor], counts: Tensor, turns: Tensor) -> Tensor:
        """Reduce a micro-batch to one row: each task's loss, its labelled pixels, and any `dice_sums`.

        The mean of a step's rows is the row of its whole batch.

        Args:
            images: Normalised (B, C, H, W) views.
            labels: Each task's (B, 1 or 3, H, W) label, with NaN where it is unknown.
            counts: The step's (T, 2) `mean_counts`.
            turns: As for `predict`.
        """
        outputs = self.predict(images, self.tasks, turns)
        tasks = self.spec.tasks
        with torch.autocast(images.device.type, enabled=False):
            losses = [
                self.task_loss(task, outputs[task.name], labels[task.name], counts[index])
                for index, task in enumerate(tasks)
            ]
            dice = [dice_sums(outputs[task.name], labels[task.name]) for task in tasks if task.dice]
            return torch.cat([torch.stack(losses), counts[:, 0], *dice])[None]

    def task_loss(self, task: Task, output: Tensor, label: Tensor, counts: Tensor) -> Tensor:
        """Return one task's scalar loss for a micro-batch, without the task's weight.

        Args:
            task: The task, with its `name` and `kind`.
            output: Its raw (B, K, H, W) output.
            label: (B, 1 or 3, H, W), with NaN where it is unknown.
            counts: (2,). The first is the step's mean number of labelled pixels in a micro-batch. A sum over pixels
                that is divided by it does not depend on how the batch is split.
        """
        return task_loss(task, output, label, counts, self.class_weights().get(task.name))

    def loss(self, rows: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its logged terms, from the rows that `embed` gave for a step's micro-batches.

        Each task's loss, without its weight, is "train/NAME".
        """
        with torch.autocast(rows.device.type, enabled=False):
            row = all_sum(rows.mean(0)) / process_count() if self.needs_whole_batch else rows[0]
            losses, pixels = self._unpack(row)
            total, logged_weights = self._weighted_sum(losses, pixels)
            logged_losses = {f"train/{name}": loss for name, loss in zip(self.tasks, losses, strict=True)}
            return {"loss": total, "train/loss_sum": torch.stack(losses).sum(), **logged_losses, **logged_weights}

    def _unpack(self, row: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each task's loss with any Dice term, and the (T,) labelled pixels, from a row of `embed`."""
        tasks = self.spec.tasks
        dice_lengths = [DICE_SUMS_PER_CLASS * task.outputs if task.dice else 0 for task in tasks]
        pixel_losses, pixels, *dice = row.split([len(tasks), len(tasks), *dice_lengths])
        losses = [
            loss + task.dice * dice_loss(sums) if task.dice else loss
            for task, loss, sums in zip(tasks, pixel_losses, dice, strict=True)
        ]
        return losses, pixels

    def _weighted_sum(self, losses: list[Tensor], pixels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the total loss, and any automatic weights by the names that they are logged under."""
        if self.weighting is None:
            weighted = [task.weight * loss for task, loss in zip(self.spec.tasks, losses, strict=True)]
            return torch.stack(weighted).sum(), {}
        total, weights = self.weighting(torch.stack(losses), pixels > 0)
        return total, {f"task_weight/{name}": weight for name, weight in zip(self.tasks, weights, strict=True)}


def _refuse_reserved_names(names: Sequence[str]) -> None:
    """Refuse a task's name that is an attribute of torch's dictionaries, or that a logged loss already has."""
    for name in names:
        if hasattr(nn.ParameterDict(), name) or name == "loss_sum":
            raise UserError(f"The name {name} is reserved. Name the task otherwise, with source={name}.")


def _make_decoder(widths: Sequence[int], spec: NetworkSpec) -> nn.Module:
    if spec.decoder == "fusion":
        return Fusion(widths, spec.decoder_width)
    if spec.decoder == "prompt":
        return PromptDecoder(widths, spec)
    return GateDecoder(widths, spec)
