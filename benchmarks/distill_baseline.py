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


def batches(files: Sequence[str], config: DistillConfig) -> Iterator[Any]:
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
    found, wanted = (x.flatten(0, -2).float() / 0.07 for x in (student, teacher))
    return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="batchmean")


def train(files: Sequence[str], config: DistillConfig, precision: str) -> None:
    device = pick_device()
    setup = set_up(config, config.views.image_size)
    teacher, student = open_teacher(config).network.to(device), setup.backbone.to(device)
    example = adapt(teacher).features(
        torch.zeros(1, 3, config.views.image_size, config.views.image_size, device=device)
    )
    heads = nn.ModuleList(nn.Linear(setup.width, x.shape[-1]) for x in (example.pooled, example.map)).to(device)
    queue = torch.zeros(config.loss.queue_size or 0, example.pooled.shape[-1], device=device)
    parameters = [*student.parameters(), *heads.parameters()]
    optimizer, scaler = (
        torch.optim.AdamW(parameters, 1e-4),
        torch.amp.GradScaler(device.type, enabled=precision == "fp16"),
    )
    for images in batches(files, config):
        images = images.to(device, non_blocking=True)
        images = images.lerp(images[torch.randperm(len(images))], float(torch.rand(())))
        with autocast(device, precision):
            with torch.no_grad():
                taught = adapt(teacher).features(images)
                wanted, wanted_cells = F.normalize(taught.pooled), F.normalize(taught.map, dim=-1).flatten(1, 2)
                queue = torch.cat([wanted, queue])[: len(queue)]
            own = adapt(student).features(images)
            cells = F.interpolate(heads[1](own.map).permute(0, 3, 1, 2), taught.map.shape[1:3], mode="bilinear")
            cells = F.normalize(cells).flatten(2).mT
            loss = _divergence(F.normalize(heads[0](own.pooled)) @ queue.T, wanted @ queue.T)
            loss = loss + _divergence(cells @ cells.mT, wanted_cells @ wanted_cells.mT)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1)
        scaler.step(optimizer)
        scaler.update()
