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

_BATCH_SIZE, _WIDTH = 128, 512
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


def main(given: argparse.Namespace) -> None:
    set_threads_and_allocator(on_cpu=True)
    torch.manual_seed(given.seed)
    views: dict[str, Any] = {"input_size": 32, "min_scale": given.smallest_crop, "gaussian_blur": 0}
    second = BYOLView2Transform(**views, solarization_prob=given.solarize_probability)
    files = Files(sorted(map(str, given.data.iterdir())), BYOLTransform(BYOLView1Transform(**views), second))
    loader = DataLoader(files, _BATCH_SIZE, shuffle=True, drop_last=True, num_workers=2, persistent_workers=True)
    backbone = create_backbone(BackboneSpec(name="resnet10_narrow"))
    layers: Any = [(backbone.num_features, _WIDTH, nn.BatchNorm1d(_WIDTH), nn.ReLU()), (_WIDTH, _WIDTH, None, None)]
    network = nn.ModuleDict({"backbone": backbone, "head": ProjectionHead(layers)})
    (decayed, spared), scale = get_weight_decay_parameters([network]), _BATCH_SIZE / 256
    groups: Any = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    if given.optimizer == "lars":
        groups[1]["lr"] = 0.0048 * scale
        optimizer: Any = LARS(groups, given.base_learning_rate * scale, momentum=0.9, weight_decay=1.5e-6)
    else:
        optimizer = torch.optim.AdamW(groups, given.base_learning_rate * scale, weight_decay=0.04)
    steps, criterion = given.epochs * len(loader), BarlowTwinsLoss(given.off_diagonal_weight)
    schedule = CosineWarmupScheduler(optimizer, steps // 10, steps)
    for step, twins in enumerate((twins for _ in range(given.epochs) for twins in loader), 1):
        optimizer.zero_grad()
        criterion(*network["head"](backbone(torch.cat(twins))).chunk(2)).backward()
        optimizer.step()
        schedule.step()
        if step % given.save_every_steps == 0 or step == steps:
            (folder := given.output_dir / "checkpoints" / f"step-{step}").mkdir(parents=True)
            save_file(network.state_dict(), folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in _DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    main(parser.parse_args())
