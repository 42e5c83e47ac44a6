"""DINOv2 from lightly's parts, put together as its documented PyTorch example does.

Its transform, masked ViT, block masks, head, three losses and momentum update, and AdamW. For a fair race it gets our
backbone, one shared head of our size, our views, batch and workers, and our precision, threads and allocator.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import timm
import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import random_block_mask, update_momentum
from lightly.transforms import DINOTransform
from plain import Files, autocast, load, pick_device
from torch import nn

from ssl_models.methods.dinov2.config import Dinov2Config


def _create_vit(config: Dinov2Config) -> Any:
    sizes = {"img_size": config.views.image_size, "dynamic_img_size": True}
    return timm.create_model(config.backbone.backbone or "", drop_path_rate=config.backbone.drop_path, **sizes)


def batches(files: Sequence[str], config: Dinov2Config) -> Iterator[Any]:
    with torch.device("meta"):
        views, patch = config.views, _create_vit(config).patch_embed.patch_size[0]
    transform = DINOTransform(
        global_crop_size=views.image_size,
        global_crop_scale=views.global_crop_area,
        local_crop_size=max(round(views.image_size * 3 / 7 / patch), 1) * patch,
        local_crop_scale=views.local_crop_area,
        n_local_views=views.local_crops,
    )
    return load(Files(files, transform), config)


def train(files: Sequence[str], config: Dinov2Config, precision: str) -> None:
    device, vit, count = pick_device(), _create_vit(config), config.model.prototypes or 0
    encoder: Any = MaskedVisionTransformerTIMM(vit=vit, antialias=False, pos_embed_initialization="skip")
    heads = [DINOv2ProjectionHead(vit.embed_dim, output_dim=count) for _ in range(2)]
    student: Any = nn.ModuleList([encoder, heads[0]]).to(device)
    teacher: Any = nn.ModuleList([deepcopy(encoder), heads[1]]).to(device).requires_grad_(False).eval()
    dino, ibot, koleo = DINOLoss(count).to(device), IBOTPatchLoss(count).to(device), KoLeoLoss()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for views in batches(files, config):
        large, small = (torch.cat(part).to(device, non_blocking=True) for part in (views[:2], views[2:]))
        hidden = random_block_mask((len(large), *vit.patch_embed.grid_size), device=device)
        mask = torch.cat([hidden.new_zeros(len(large), vit.num_prefix_tokens), hidden.flatten(1)], dim=1)
        with autocast(device, precision):
            with torch.no_grad():
                taught = teacher[0].encode(large)
                view_targets, patch_targets = teacher[1](taught[:, 0]), teacher[1](taught[mask])
            tokens = student[0].encode(large, mask=mask)
            logits = student[1](torch.cat([tokens[:, 0], student[0].encode(small)[:, 0]]))
            loss = dino(view_targets.chunk(2), logits.chunk(len(views)), teacher_temp=0.04)
            loss = loss + ibot(patch_targets, student[1](tokens[mask]), hidden, teacher_temp=0.04)
            loss = loss + 0.1 * sum(koleo(part) for part in tokens[:, 0].chunk(2))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        update_momentum(student, teacher, 0.994)
