"""Barlow Twins from lightly's parts, put together as its documented PyTorch example does.

Its transform, projection head and loss, and plain SGD. For a fair race it gets our backbone, projector widths, batch
and workers, our precision, threads and allocator, and pinned memory.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from lightly.loss import BarlowTwinsLoss
from lightly.models.modules.heads import ProjectionHead
from lightly.transforms import BYOLTransform, BYOLView1Transform, BYOLView2Transform
from plain import Files, autocast, load, pick_device
from torch import nn

from ssl_models.methods.barlow_twins import set_up_barlow_twins
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig


def batches(files: Sequence[str], config: BarlowTwinsConfig) -> Iterator[Any]:
    """Return one epoch of batches, whose views the workers make."""
    size = config.views.image_size
    return load(Files(files, BYOLTransform(BYOLView1Transform(size), BYOLView2Transform(size))), config)


def train(files: Sequence[str], config: BarlowTwinsConfig, precision: str) -> None:
    """Train for one epoch over `files`, unless the benchmark's meter interrupts it."""
    device = pick_device()
    backbone = set_up_barlow_twins(config).backbone
    # BarlowTwinsProjectionHead is this class with one hidden width.
    *hidden, last = pairwise([backbone.num_features, *config.model.projector_widths])
    layers: list[Any] = [(*widths, nn.BatchNorm1d(widths[1]), nn.ReLU()) for widths in hidden]  # type: ignore[arg-type]
    network = nn.Sequential(backbone, ProjectionHead([*layers, (*last, None, None)])).to(device)
    criterion = BarlowTwinsLoss()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for twins in batches(files, config):
        with autocast(device, precision):
            loss = criterion(*(network(view.to(device, non_blocking=True)) for view in twins))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
