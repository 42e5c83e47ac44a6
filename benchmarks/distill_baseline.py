"""Distillation as a plain PyTorch loop: torchvision's views, mixup, both relation losses, and AdamW.

It gets our teacher, student, sizes, batch and workers, and our precision, threads and allocator.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from plain import Files, autocast, load, pick_device
from torch import Tensor, nn
from torchvision.transforms import v2

from ssl_models.backbones.adapters import adapt
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.distill.teacher import open_teacher
from ssl_models.pretraining import set_up

_TEMPERATURE = 0.07


def batches(files: Sequence[str], config: DistillConfig) -> Iterator[Any]:
    """Return one epoch of batches, whose views the workers make."""
    steps = [
        v2.RandomResizedCrop(
            config.views.image_size, config.views.crop_area, interpolation=v2.InterpolationMode.BICUBIC
        ),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(Preprocessing.mean, Preprocessing.std),
    ]
    return load(Files(files, v2.Compose(steps)), config)


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean KL divergence between the two networks' softmaxes over (..., N) similarities."""
    student_logits = student.flatten(0, -2).float() / _TEMPERATURE
    teacher_logits = teacher.flatten(0, -2).float() / _TEMPERATURE
    return F.kl_div(student_logits.log_softmax(1), teacher_logits.softmax(1), reduction="batchmean")


def train(files: Sequence[str], config: DistillConfig, precision: str) -> None:
    """Train for one epoch over `files`, unless the benchmark's meter interrupts it."""
    device = pick_device()
    size = config.views.image_size
    setup = set_up(config, size)
    teacher = open_teacher(config).network.to(device)
    student = setup.backbone.to(device)
    example = adapt(teacher).features(torch.zeros(1, 3, size, size, device=device))
    pooled_head = nn.Linear(setup.width, example.pooled.shape[-1]).to(device)
    cell_head = nn.Linear(setup.width, example.map.shape[-1]).to(device)
    queue = torch.zeros(config.loss.queue_size or 0, example.pooled.shape[-1], device=device)
    parameters = [*student.parameters(), *pooled_head.parameters(), *cell_head.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for images in batches(files, config):
        images = images.to(device, non_blocking=True)
        images = images.lerp(images[torch.randperm(len(images))], float(torch.rand(())))
        with autocast(device, precision):
            with torch.no_grad():
                teacher_features = adapt(teacher).features(images)
                teacher_pooled = F.normalize(teacher_features.pooled)
                teacher_cells = F.normalize(teacher_features.map, dim=-1).flatten(1, 2)
                queue = torch.cat([teacher_pooled, queue])[: len(queue)]
            features = adapt(student).features(images)
            teacher_grid = teacher_features.map.shape[1:3]
            cells = F.interpolate(cell_head(features.map).permute(0, 3, 1, 2), teacher_grid, mode="bilinear")
            cells = F.normalize(cells).flatten(2).mT  # (B, D, H, W) -> (B, H * W, D)
            loss = _divergence(F.normalize(pooled_head(features.pooled)) @ queue.T, teacher_pooled @ queue.T)
            loss = loss + _divergence(cells @ cells.mT, teacher_cells @ teacher_cells.mT)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1)
        scaler.step(optimizer)
        scaler.update()
