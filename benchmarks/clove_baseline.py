"""CLoVE written the plain way, as its authors' program works.

Pillow transforms in the workers, float32 batches, an eager network, a loop over the loss's terms and
over the parameters, and a read of the loss at each step. The networks are the product's.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image, ImageFilter, ImageOps
from plain import Files, autocast, load, pick_device
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional

from ssl_models.core.settings.pretraining import MultiCropConfig
from ssl_models.methods.clove import Clove, set_up_clove
from ssl_models.methods.clove.config import CloveConfig


class PillowViews:
    """Makes an image's two global views and its local ones, with their (views, 4) boxes."""

    def __init__(self, config: MultiCropConfig) -> None:
        self.config = config
        self.recolour = transforms.Compose(
            [
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], config.jitter_probability),
                transforms.RandomGrayscale(config.greyscale_probability),
            ]
        )

    def __call__(self, image: Image.Image) -> tuple[list[Tensor], Tensor]:
        config = self.config
        first_blur, second_blur, local_blur = config.blur_probabilities
        crops = [
            self._view(image, config.image_size, config.global_crop_area, first_blur, 0),
            self._view(image, config.image_size, config.global_crop_area, second_blur, config.solarize_probability),
        ]
        for _ in range(config.local_crops):
            crops.append(self._view(image, config.local_size, config.local_crop_area, local_blur, 0))
        return [view for view, _ in crops], torch.tensor([box for _, box in crops])

    def _view(
        self, image: Image.Image, size: int, area: tuple[float, float], blur: float, solarize: float
    ) -> tuple[Tensor, list[float]]:
        """Return a view and its box in 0..1, with x0 > x1 if mirrored. `blur` and `solarize` are probabilities."""
        top, left, height, width = transforms.RandomResizedCrop.get_params(image, area, (3 / 4, 4 / 3))
        view = image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BICUBIC)
        x0, x1 = (x / max(image.width - 1, 1) for x in (left, left + width - 1))
        y0, y1 = (y / max(image.height - 1, 1) for y in (top, top + height - 1))
        if random.random() < self.config.flip_probability:
            view = ImageOps.mirror(view)
            x0, x1 = x1, x0
        view = self.recolour(view)
        if random.random() < blur:
            view = view.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        if random.random() < solarize:
            view = ImageOps.solarize(view)
        pixels = functional.normalize(functional.to_tensor(view), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return pixels, [x0, y0, x1, y1]


def batches(files: Sequence[str], config: CloveConfig) -> Iterator[Any]:
    """Return one epoch of batches, whose views the workers make."""
    return load(Files(files, PillowViews(config.views)), config)


def looped_loss(students: Sequence[Tensor], teachers: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return the mean loss over pairs of different views, from a (B, D, H, W) map each and (views, B, 4) boxes."""
    terms = [
        _term(student, teacher, boxes[i], boxes[j])
        for i, student in enumerate(students)
        for j, teacher in enumerate(teachers)
        if i != j
    ]
    return torch.stack(terms).mean()


def _term(student: Tensor, teacher: Tensor, student_box: Tensor, teacher_box: Tensor) -> Tensor:
    """Return one pair's loss, which pulls together cells that are close in the image, and pushes others apart."""
    student_centres, student_diagonal = _grid(student, student_box)
    teacher_centres, teacher_diagonal = _grid(teacher, teacher_box)
    image_distance = (student_centres[:, :, None] - teacher_centres[:, None]).norm(dim=3)
    positive = image_distance / torch.maximum(student_diagonal, teacher_diagonal)[:, None, None] < 0.7
    distance = -2 * student.flatten(2).mT @ teacher.flatten(2)
    pull = (distance * positive).sum((1, 2)) / (positive.sum((1, 2)) + 1e-6)
    nearest = distance.masked_fill(positive, torch.inf).sort(dim=2).values[:, :, 1:10]
    exists = nearest.isfinite()
    per_cell = nearest.where(exists, 0).sum(2) / exists.sum(2).clamp(min=1)
    push = per_cell.sum(1) / exists.any(2).sum(1).clamp(min=1)
    return (2 * pull - push + 100).clamp(min=0).mean()


def _grid(maps: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, H * W, 2) centres of the maps' cells in the image, and the (B,) length of a cell's diagonal."""
    rows, columns = maps.shape[2:]
    cell = torch.stack([(box[:, 2] - box[:, 0]) / columns, (box[:, 3] - box[:, 1]) / rows], dim=1)
    indices = torch.cartesian_prod(torch.arange(rows, device=box.device), torch.arange(columns, device=box.device))
    return box[:, None, :2] + (indices.flip(1) + 0.5) * cell[:, None], cell.norm(dim=1)


class LoopedLars(torch.optim.Optimizer):
    """LARS with momentum, one parameter at a time. It reads each matrix's norms on the host."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.01})
        self.velocities = {weight: torch.zeros_like(weight) for weight in parameters}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            if weight.ndim > 1:
                weight.grad.add_(weight, alpha=1e-5)
                weight_norm = weight.norm()
                gradient_norm = weight.grad.norm()
                if weight_norm > 0 and gradient_norm > 0:
                    weight.grad.mul_(0.001 * weight_norm / (gradient_norm + 1e-8))
            velocity = self.velocities[weight]
            weight.sub_(velocity.mul_(0.9).add_(weight.grad), alpha=self.defaults["lr"])


def train(files: Sequence[str], config: CloveConfig, precision: str) -> None:
    """Train for one epoch over `files`, unless the benchmark's meter interrupts it."""
    device = pick_device()
    setup = set_up_clove(config)
    model = Clove(setup.backbone, setup.width, config.model).to(device)
    optimizer = LoopedLars([weight for weight in model.parameters() if weight.requires_grad])
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    student = [*model.backbone.parameters(), *model.projector.parameters()]
    teacher = [*model.teacher_backbone.parameters(), *model.teacher_projector.parameters()]
    for views, boxes in batches(files, config):
        views = [view.to(device, non_blocking=True) for view in views]
        batch_size = len(boxes)
        for teacher_weight, student_weight in zip(teacher, student, strict=True):
            teacher_weight.data = 0.99 * teacher_weight.data + 0.01 * student_weight.data
        with autocast(device, precision):
            groups = [torch.cat(group) for group in (views[:2], views[2:]) if group]
            students = [maps.float() for group in groups for maps in model.student_map(group).split(batch_size)]
            teachers = model.teacher_map(groups[0]).float().split(batch_size)
        loss = looped_loss(students, teachers, boxes.to(device).transpose(0, 1))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
