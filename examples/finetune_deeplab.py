"""Fine-tune torchvision's DeepLabV3 from a ResNet that was trained here.

python examples/finetune_deeplab.py RUN [STEPS]

It learns to find a disc in noise, so that it runs without a download. Put your own images and masks in `make_batch`.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3
from torchvision.transforms.functional import normalize

import ssl_models

SIZE = 64
CLASSES = 2


def make_batch(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Return RGB images (B, 3, H, W) in 0..1, and each pixel's class (B, H, W)."""
    pixels = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)
    centres = SIZE * torch.rand(count, 1, 1, 2)
    masks = (pixels - centres).norm(dim=3) < SIZE / 2
    images = (torch.rand(count, 3, SIZE, SIZE) + masks[:, None]) / 2
    return images.to(device), masks.long().to(device)


def main(weights: str, steps: int) -> None:
    """Fine-tune from `weights`, and print the pixel accuracy on new images."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backbone = ssl_models.load(weights)
    mean = backbone.pretrained_cfg["mean"]
    std = backbone.pretrained_cfg["std"]
    body = IntermediateLayerGetter(backbone, {"layer4": "out"})
    model = DeepLabV3(body, DeepLabHead(backbone.num_features, CLASSES)).to(device).train()
    optimizer = torch.optim.AdamW(
        [{"params": body.parameters(), "lr": 1e-4}, {"params": model.classifier.parameters()}]
    )

    for _ in range(steps):
        images, masks = make_batch(8, device)
        logits = model(normalize(images, mean, std))["out"]
        loss = F.cross_entropy(logits, masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    images, masks = make_batch(64, device)
    model.eval()
    with torch.no_grad():
        predicted = model(normalize(images, mean, std))["out"].argmax(1)
    print(f"pixel accuracy: {(predicted == masks).float().mean():.1%}")


if __name__ == "__main__":
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 100
    main(sys.argv[1], steps)
