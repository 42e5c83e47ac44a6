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
    """Return one epoch of batches, whose views the workers make."""
    views = config.views
    with torch.device("meta"):
        patch_size = _create_vit(config).patch_embed.patch_size[0]
    patches_per_local_side = max(round(views.image_size * 3 / 7 / patch_size), 1)
    transform = DINOTransform(
        global_crop_size=views.image_size,
        global_crop_scale=views.global_crop_area,
        local_crop_size=patches_per_local_side * patch_size,
        local_crop_scale=views.local_crop_area,
        n_local_views=views.local_crops,
    )
    return load(Files(files, transform), config)


def train(files: Sequence[str], config: Dinov2Config, precision: str) -> None:
    """Train for one epoch over `files`, unless the benchmark's meter interrupts it."""
    device = pick_device()
    vit = _create_vit(config)
    prototypes = config.model.prototypes or 0
    encoder: Any = MaskedVisionTransformerTIMM(vit=vit, antialias=False, pos_embed_initialization="skip")
    student_head = DINOv2ProjectionHead(vit.embed_dim, output_dim=prototypes)
    teacher_head = DINOv2ProjectionHead(vit.embed_dim, output_dim=prototypes)
    student = nn.ModuleList([encoder, student_head]).to(device)
    teacher_encoder = deepcopy(encoder)
    teacher = nn.ModuleList([teacher_encoder, teacher_head]).to(device).requires_grad_(False).eval()
    dino = DINOLoss(prototypes).to(device)
    ibot = IBOTPatchLoss(prototypes).to(device)
    koleo = KoLeoLoss()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for views in batches(files, config):
        global_views, local_views = (torch.cat(part).to(device, non_blocking=True) for part in (views[:2], views[2:]))
        patch_mask = random_block_mask((len(global_views), *vit.patch_embed.grid_size), device=device)
        mask = torch.cat([patch_mask.new_zeros(len(global_views), vit.num_prefix_tokens), patch_mask.flatten(1)], dim=1)
        with autocast(device, precision):
            with torch.no_grad():
                teacher_tokens = teacher_encoder.encode(global_views)
                view_targets = teacher_head(teacher_tokens[:, 0])
                patch_targets = teacher_head(teacher_tokens[mask])
            tokens = encoder.encode(global_views, mask=mask)
            logits = student_head(torch.cat([tokens[:, 0], encoder.encode(local_views)[:, 0]]))
            loss = dino(view_targets.chunk(2), logits.chunk(len(views)), teacher_temp=0.04)
            loss = loss + ibot(patch_targets, student_head(tokens[mask]), patch_mask, teacher_temp=0.04)
            loss = loss + 0.1 * sum(koleo(part) for part in tokens[:, 0].chunk(2))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        update_momentum(student, teacher, 0.994)
