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
    """Makes the paper's two standardised (3, H, W) views of an image."""

    def __init__(self, size: int) -> None:
        self.crop_and_recolour = transforms.Compose(
            [
                transforms.RandomResizedCrop(size, interpolation=transforms.InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
            ]
        )
        standardize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.to_input = transforms.Compose([transforms.ToTensor(), standardize])

    def __call__(self, image: Image.Image) -> list[Tensor]:
        twins = []
        for blur_probability, solarize_probability in ((1.0, 0.0), (0.1, 0.2)):
            view = self.crop_and_recolour(image)
            if random.random() < blur_probability:
                view = view.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
            if random.random() < solarize_probability:
                view = ImageOps.solarize(view)
            twins.append(self.to_input(view))
        return twins


def batches(files: Sequence[str], config: BarlowTwinsConfig) -> Iterator[Any]:
    """Return one epoch of batches, whose views the workers make."""
    return load(Files(files, PillowTwins(config.views.image_size)), config)


def matrix_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """Return the loss of two standardised (B, D) embeddings, from their (D, D) cross-correlation."""
    batch_size, width = first.shape
    correlation = first.T @ second / batch_size
    # After the first entry, every row of D + 1 entries ends with one of the diagonal.
    off_diagonal = correlation.flatten()[1:].view(width - 1, width + 1)[:, :-1]
    return (correlation.diagonal() - 1).pow(2).sum() + off_diagonal_weight * off_diagonal.pow(2).sum()


class LoopedLars(torch.optim.Optimizer):
    """LARS with momentum, one parameter at a time. Vectors get neither weight decay nor a trust ratio."""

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
    """Train for one epoch over `files`, unless the benchmark's meter interrupts it."""
    device = pick_device()
    setup = set_up_barlow_twins(config)
    model = BarlowTwins(setup.backbone, setup.width, config.model).to(device)
    optimizer = LoopedLars(list(model.parameters()))
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for twins in batches(files, config):
        with autocast(device, precision):
            views = (view.to(device, non_blocking=True) for view in twins)
            first, second = (model.bn(model.projector(model.backbone(view))) for view in views)
            loss = matrix_loss(first, second, config.model.off_diagonal_weight)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
