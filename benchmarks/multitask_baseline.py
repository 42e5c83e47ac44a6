"""PGT and TIT trained as their authors' program works.

The workers augment and send float32 maps. Each task has an eager forward and backward pass, and its loss is read.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import multitask_plain
import numpy as np
import torch
from multitask_plain import IGNORED
from PIL import Image
from plain import autocast, load, pick_device
from torch.utils.data import Dataset

from ssl_models.methods.multitask import MultiTaskConfig, build_multitask, open_dense_data

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_STD = np.array([0.229, 0.224, 0.225], np.float32)
_CROP_ATTEMPTS = 11
_LARGEST_CLASS_SHARE = 0.75


def train(files: Sequence[str], config: MultiTaskConfig, precision: str) -> None:
    """Train the product's network on NYUD's image `files`, one task after another."""
    device = pick_device()
    data, config = open_dense_data(config)
    network = build_multitask(config, data).model.to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    loss_sums = dict.fromkeys(network.tasks, 0.0)
    for batch in batches(files, config):
        batch = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
        optimizer.zero_grad()
        for task in network.spec.tasks:
            with autocast(device, precision):
                output = multitask_plain.forward(network, batch["image"], task.name)
                loss = multitask_plain.loss(task, output.float(), batch[task.name])
            loss_sums[task.name] += loss.item()
            scaler.scale(task.weight * loss).backward()
        scaler.step(optimizer)
        scaler.update()


def batches(files: Sequence[str], config: MultiTaskConfig) -> Iterator[Any]:
    """Return the loader's batches: the "image" and each task's label, all augmented."""
    return load(Nyud(files, config.views.image_size or ()), config)


class Nyud(Dataset[Any]):
    """NYUD's images and their four labels: zoomed, cropped to `size`, flipped, distorted in colour and padded."""

    def __init__(self, files: Sequence[str], size: Sequence[int]) -> None:
        self.files = files
        self.size = (size[0], size[-1])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        maps = _read_zoomed(Path(self.files[index]), zoom=random.uniform(0.5, 2))
        window = self._choose_window(maps["semseg"])
        maps = {name: values[window] for name, values in maps.items()}
        if random.random() < 0.5:
            maps = {name: values[:, ::-1] for name, values in maps.items()}
            maps["normals"] = maps["normals"] * np.array([-1, 1, 1], np.float32)
        maps["image"] = (_distort_colours(maps["image"]) / np.float32(255) - _MEAN) / _STD
        return {name: self._pad(values, 0 if name == "image" else IGNORED) for name, values in maps.items()}

    def _choose_window(self, classes: np.ndarray) -> tuple[slice, slice]:
        """Draw a crop again while one class covers most of it."""
        height, width = self.size
        for _ in range(_CROP_ATTEMPTS):
            top = random.randint(0, max(classes.shape[0] - height, 0))
            left = random.randint(0, max(classes.shape[1] - width, 0))
            window = (slice(top, top + height), slice(left, left + width))
            values, counts = np.unique(classes[window], return_counts=True)
            counts = counts[values != IGNORED]
            if len(counts) > 1 and counts.max() < _LARGEST_CLASS_SHARE * counts.sum():
                break
        return window

    def _pad(self, values: np.ndarray, fill: float) -> torch.Tensor:
        """Centre an (h, w, C) map in the crop's size, as a float32 (C, H, W) tensor."""
        margins = [side - length for side, length in zip(self.size, values.shape[:2], strict=True)]
        padding = [(margin // 2, margin - margin // 2) for margin in margins]
        padded = np.pad(values, [*padding, (0, 0)], constant_values=fill)
        return torch.from_numpy(padded.astype(np.float32)).permute(2, 0, 1).contiguous()


def _read_zoomed(file: Path, zoom: float) -> dict[str, np.ndarray]:
    """Return the image in `file` and its labels as (H, W, C) maps, enlarged by `zoom`."""
    root = file.parents[1]

    def read_label(folder: str) -> np.ndarray:
        return np.atleast_3d(np.asarray(Image.open(root / folder / file.name), np.float32))

    image = Image.open(file).convert("RGB")
    classes = read_label("segmentation")
    depth = np.load(root / "depth" / f"{file.stem}.npy")[..., None]
    labels = {
        "semseg": np.where(classes == 0, IGNORED, classes - 1),
        "edge": read_label("edge") / 255,
        "normals": read_label("normals") / 127.5 - 1,
        "depth": np.where(depth == 0, IGNORED, depth / zoom),
    }
    height = int(image.height * zoom)
    width = int(image.width * zoom)
    nearest_rows = np.arange(height) * image.height // height
    nearest_columns = np.arange(width) * image.width // width
    maps = {name: values[nearest_rows][:, nearest_columns] for name, values in labels.items()}
    maps["image"] = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return maps


def _distort_colours(pixels: np.ndarray) -> np.ndarray:
    """Change the brightness, contrast, saturation and hue of uint8 pixels, each half of the time."""

    def maybe_change(values: np.ndarray, factor: float = 1, offset: float = 0) -> np.ndarray:
        if random.random() < 0.5:
            return values
        return (values.astype(np.float32) * factor + offset).clip(0, 255).astype(np.uint8)

    pixels = maybe_change(pixels, offset=random.uniform(-32, 32))
    pixels = maybe_change(pixels, factor=random.uniform(0.5, 1.5))
    hsv = np.array(Image.fromarray(np.ascontiguousarray(pixels)).convert("HSV"))
    hsv[..., 1] = maybe_change(hsv[..., 1], factor=random.uniform(0.5, 1.5))
    hue_shift = random.randint(-25, 25) % 256
    hsv[..., 0] += np.uint8(hue_shift if random.random() < 0.5 else 0)
    return np.asarray(Image.frombytes("HSV", hsv.shape[1::-1], hsv.tobytes()).convert("RGB"))
