"""lightly's side of time_to_accuracy.py. The defaults are its published benchmark's, without blur for small images."""

import argparse
from pathlib import Path
from typing import Any

import torch
from lightly.loss import BarlowTwinsLoss
from lightly.models.modules.heads import ProjectionHead
from lightly.models.utils import get_weight_decay_parameters
from lightly.transforms import BYOLTransform, BYOLView1Transform, BYOLView2Transform
from lightly.utils.lars import LARS
from lightly.utils.scheduler import CosineWarmupScheduler
from plain import Files
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.training.machine.cores import set_threads_and_allocator

_BATCH_SIZE = 128
_WIDTH = 512
_DEFAULTS = {
    "data": Path(),
    "output-dir": Path(),
    "epochs": 1,
    "seed": 0,
    "save-every-steps": 1,
    "optimizer": "lars",
    "base-learning-rate": 0.2,
    "off-diagonal-weight": 5e-3,
    "smallest-crop": 0.08,
    "solarize-probability": 0.2,
}


def create_loader(given: argparse.Namespace) -> DataLoader[Any]:
    """Return a loader of two 32-pixel views of each file in --data."""
    views: dict[str, Any] = {"input_size": 32, "min_scale": given.smallest_crop, "gaussian_blur": 0}
    first = BYOLView1Transform(**views)
    second = BYOLView2Transform(**views, solarization_prob=given.solarize_probability)
    files = Files(sorted(map(str, given.data.iterdir())), BYOLTransform(first, second))
    return DataLoader(files, _BATCH_SIZE, shuffle=True, drop_last=True, num_workers=2, persistent_workers=True)


def create_optimizer(network: nn.Module, given: argparse.Namespace) -> torch.optim.Optimizer:
    """Return LARS or AdamW, with learning rates scaled from a batch of 256."""
    decayed, not_decayed = get_weight_decay_parameters([network])
    groups: Any = [{"params": decayed}, {"params": not_decayed, "weight_decay": 0.0}]
    scale = _BATCH_SIZE / 256
    if given.optimizer == "lars":
        groups[1]["lr"] = 0.0048 * scale
        return LARS(groups, given.base_learning_rate * scale, momentum=0.9, weight_decay=1.5e-6)
    return torch.optim.AdamW(groups, given.base_learning_rate * scale, weight_decay=0.04)


def main(given: argparse.Namespace) -> None:
    """Train Barlow Twins, and save the weights in the same layout as our script's checkpoints."""
    set_threads_and_allocator(on_cpu=True)
    torch.manual_seed(given.seed)
    loader = create_loader(given)
    backbone = create_backbone(BackboneSpec(name="resnet10_narrow"))
    layers: Any = [(backbone.num_features, _WIDTH, nn.BatchNorm1d(_WIDTH), nn.ReLU()), (_WIDTH, _WIDTH, None, None)]
    network = nn.ModuleDict({"backbone": backbone, "head": ProjectionHead(layers)})
    optimizer = create_optimizer(network, given)
    criterion = BarlowTwinsLoss(given.off_diagonal_weight)
    steps = given.epochs * len(loader)
    schedule = CosineWarmupScheduler(optimizer, steps // 10, steps)
    batches = (twins for _ in range(given.epochs) for twins in loader)
    for step, twins in enumerate(batches, start=1):
        optimizer.zero_grad()
        criterion(*network["head"](backbone(torch.cat(twins))).chunk(2)).backward()
        optimizer.step()
        schedule.step()
        if step % given.save_every_steps == 0 or step == steps:
            folder = given.output_dir / "checkpoints" / f"step-{step}"
            folder.mkdir(parents=True)
            save_file(network.state_dict(), folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in _DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    main(parser.parse_args())
