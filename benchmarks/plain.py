"""What the baselines and peers share: torch's own loader and autocast."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from ssl_models.core.settings.training import TrainingConfig


class Files(Dataset[Any]):
    """Image files, each decoded by Pillow and then transformed."""

    def __init__(self, files: Sequence[str], transform: Callable[[Image.Image], Any]) -> None:
        self.files = files
        self.transform = transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.open(self.files[index]).convert("RGB"))


def load(files: Dataset[Any], config: TrainingConfig) -> Iterator[Any]:
    """Return one epoch of shuffled batches, with the batch size and workers of `config`."""
    workers = config.data.num_workers or 0
    pinned = torch.cuda.is_available()
    return iter(DataLoader(files, config.run.batch_size, shuffle=True, num_workers=workers, pin_memory=pinned))


def pick_device() -> torch.device:
    """Return the GPU if there is one, and let cuDNN search for its fastest kernels."""
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the context for a precision of "no", "bf16" or "fp16"."""
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "no")
