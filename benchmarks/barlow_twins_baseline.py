"""Barlow Twins written the plain way, as its authors' program works.

Pillow transforms in the workers, float32 batches, an eager network, the whole cross-correlation matrix, and a loop
over the parameters. The networks are the product's.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image, ImageFilter, ImageOps
from plain import Files, autocast, load, pick_device
from torch import Tensor
from torchvision import transforms

from ssl_models.methods.barlow_twins import BarlowTwins, set_up_barlow_twins
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig


class PillowTwins:
    def __init__(self, size: int) -> None:
        self.before = transforms.Compose(
            [
                transforms.RandomResizedCrop(size, interpolation=transforms.InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
            ]
        )
        standardize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.after = transforms.Compose([transforms.ToTensor(), standardize])

    def __call__(self, image: Image.Image) -> list[Tensor]:
        twins = []
        for blur, solarize in ((1.0, 0.0), (0.1, 0.2)):
            view = self.before(image)
            if random.random() < blur:
                view = view.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
            twins.append(self.after(ImageOps.solarize(view) if random.random() < solarize else view))
        return twins


def batches(files: Sequence[str], config: BarlowTwinsConfig) -> Iterator[Any]:
    return load(Files(files, PillowTwins(config.views.image_size)), config)


def matrix_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """From two standardised (B, D) embeddings."""
    correlation, width = first.T @ second / len(first), first.shape[1]
    others = correlation.flatten()[1:].view(width - 1, width + 1)[:, :-1]
    return (correlation.diagonal() - 1).pow(2).sum() + off_diagonal_weight * others.pow(2).sum()


class LoopedLars(torch.optim.Optimizer):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.001})
        self.velocities = {weight: torch.zeros_like(weight) for weight in parameters}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, velocity in self.velocities.items():
            direction: Any = weight.grad
            if weight.ndim > 1:
                direction = direction.add(weight, alpha=1e-6)
                norms = torch.stack([weight.norm(), direction.norm()])
                direction = direction * torch.where(norms.min() > 0, 0.001 * norms[0] / norms[1], 1)
            weight.sub_(velocity.mul_(0.9).add_(direction), alpha=self.defaults["lr"])


def train(files: Sequence[str], config: BarlowTwinsConfig, precision: str) -> None:
    device = pick_device()
    setup = set_up_barlow_twins(config)
    model = BarlowTwins(setup.backbone, setup.width, config.model).to(device)
    optimizer = LoopedLars(list(model.parameters()))
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for twins in batches(files, config):
        with autocast(device, precision):
            first, second = (model.bn(model.projector(model.backbone(x.to(device, non_blocking=True)))) for x in twins)
            loss = matrix_loss(first, second, config.model.off_diagonal_weight)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
