"""Barlow Twins in a plain PyTorch loop, from the package's model, optimizer and device-side views.

python examples/own_loop.py FOLDER_OF_IMAGES [EPOCHS]
"""

import sys
from functools import partial
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader

import ssl_models

SIZE = 64


def main(folder: Path, epochs: int) -> None:
    """Train a ResNet-18 on the images under `folder`, and print each epoch's mean loss."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    files = [file for file in sorted(folder.rglob("*")) if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if len(files) < 2:
        sys.exit(f"{folder} holds {len(files)} JPEG or PNG file(s). Name a folder with at least two.")

    # The loader only decodes and packs the images. Their two random views are made on the device.
    batch_size = min(32, len(files))
    pack = partial(ssl_models.pack_images, side=2 * SIZE)
    loader = DataLoader(files, batch_size, shuffle=True, drop_last=True, collate_fn=pack)  # type: ignore[arg-type,var-annotated]
    view = ssl_models.ViewSpec(size=SIZE, area=(0.3, 1.0))
    views = ssl_models.RandomViews([[view, view]], ssl_models.Preprocessing(image_size=SIZE)).to(device)

    backbone = timm.create_model("resnet18", num_classes=0)
    config = ssl_models.BarlowTwinsModelConfig(projector_widths=(512, 512))
    model = ssl_models.BarlowTwins(backbone, backbone.num_features, config).to(device)
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    # Biases and normalisation layers take plain SGD steps, without LARS's trust ratio.
    optimizer = ssl_models.Lars([{"params": weights}, {"params": biases, "trust": None, "lr": 0.001}], lr=2.0)

    for epoch in range(epochs):
        losses = []
        for batch in loader:
            (twins,), _ = views(batch.to(device))
            loss = model(twins)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.1f}")


if __name__ == "__main__":
    epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10
    main(Path(sys.argv[1]), epochs)
