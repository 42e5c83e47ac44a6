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

from ssl_models.methods.multitask.build import build_multitask, open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Nyud(Dataset[Any]):
    def __init__(self, files: Sequence[str], size: Sequence[int]) -> None:
        self.files, self.size = files, (size[0], size[-1])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        file = Path(self.files[index])
        image, zoom = Image.open(file).convert("RGB"), random.uniform(0.5, 2)

        def read(folder: str) -> np.ndarray:
            return np.atleast_3d(np.asarray(Image.open(file.parents[1] / folder / file.name), np.float32))

        classes, depth = read("segmentation"), np.load(file.parents[1] / "depth" / f"{file.stem}.npy")[..., None]
        maps = {"semseg": np.where(classes == 0, IGNORED, classes - 1), "edge": read("edge") / 255}
        maps |= {"normals": read("normals") / 127.5 - 1, "depth": np.where(depth == 0, IGNORED, depth / zoom)}
        height, width = int(image.height * zoom), int(image.width * zoom)
        rows, columns = np.arange(height) * image.height // height, np.arange(width) * image.width // width
        maps = {name: values[rows][:, columns] for name, values in maps.items()}
        maps["image"] = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        window = self._window(maps["semseg"])
        maps = {name: values[window] for name, values in maps.items()}
        if random.random() < 0.5:
            maps = {name: values[:, ::-1] for name, values in maps.items()}
            maps["normals"] = maps["normals"] * np.array([-1, 1, 1], np.float32)
        maps["image"] = (_distorted(maps["image"]) / np.float32(255) - _MEAN) / _STD
        return {name: self._padded(values, 0 if name == "image" else IGNORED) for name, values in maps.items()}

    def _window(self, classes: np.ndarray) -> tuple[slice, ...]:
        for _ in range(11):
            starts = (random.randint(0, max(classes.shape[axis] - self.size[axis], 0)) for axis in (0, 1))
            window = tuple(slice(start, start + side) for start, side in zip(starts, self.size, strict=True))
            values, counts = np.unique(classes[window], return_counts=True)
            if len(counts := counts[values != IGNORED]) > 1 and counts.max() < 0.75 * counts.sum():
                break
        return window

    def _padded(self, values: np.ndarray, filling: float) -> torch.Tensor:
        spare = [side - length for side, length in zip(self.size, values.shape, strict=False)]
        padded = np.pad(values, [*((x // 2, x - x // 2) for x in spare), (0, 0)], constant_values=filling)
        return torch.from_numpy(padded.astype(np.float32)).permute(2, 0, 1).contiguous()


def _distorted(pixels: np.ndarray) -> np.ndarray:
    def changed(values: np.ndarray, factor: float = 1, offset: float = 0) -> np.ndarray:
        if random.random() < 0.5:
            return values
        return (values.astype(np.float32) * factor + offset).clip(0, 255).astype(np.uint8)

    pixels = changed(changed(pixels, offset=random.uniform(-32, 32)), random.uniform(0.5, 1.5))
    hsv = np.array(Image.fromarray(np.ascontiguousarray(pixels)).convert("HSV"))
    hsv[..., 1] = changed(hsv[..., 1], random.uniform(0.5, 1.5))
    hsv[..., 0] += np.uint8(random.randint(-25, 25) % 256 * (random.random() < 0.5))
    return np.asarray(Image.frombytes("HSV", hsv.shape[1::-1], hsv.tobytes()).convert("RGB"))


def batches(files: Sequence[str], config: MultiTaskConfig) -> Iterator[Any]:
    return load(Nyud(files, config.views.image_size or ()), config)


def train(files: Sequence[str], config: MultiTaskConfig, precision: str) -> None:
    device, (data, config) = pick_device(), open_dense_data(config)
    network = build_multitask(config, data).model.to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, weight_decay=1e-4)
    scaler, totals = torch.amp.GradScaler(device.type, enabled=precision == "fp16"), dict.fromkeys(network.tasks, 0.0)
    for batch in batches(files, config):
        batch = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
        optimizer.zero_grad()
        for task in network.spec.tasks:
            with autocast(device, precision):
                output = multitask_plain.forward(network, batch["image"], task.name)
                loss = multitask_plain.loss(task, output.float(), batch[task.name])
            totals[task.name] += loss.item()
            scaler.scale(task.weight * loss).backward()
        scaler.step(optimizer)
        scaler.update()
