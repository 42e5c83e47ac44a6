"""TCA written the plain way, as its authors' program works.

The workers read whole videos from HDF5 and pad them. torch's own transformer takes the padding too, and the bank is
cloned at each step.
"""

import copy
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import torch
import torch.nn.functional as F
from plain import autocast, load, pick_device
from torch import Tensor, nn
from torch.utils.data import Dataset

from ssl_models.methods.tca.config import TcaConfig


class Samples(Dataset[Any]):
    """Each pair with random negatives, as padded (videos, T, C) frames and the videos' lengths."""

    def __init__(self, file: str, config: TcaConfig) -> None:
        self.stored = h5py.File(file)
        self.sampling = config.sampling
        self.pairs = [line.split(",") for line in Path(str(config.data.pairs)).read_text().split()]
        self.ids = list(self.stored)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        longest = self.sampling.max_frames
        padded = []
        lengths = []
        for name in [*self.pairs[index], *random.sample(self.ids, self.sampling.negatives or 0)]:
            frames = torch.from_numpy(self.stored[name][:])
            start = random.randint(0, max(len(frames) - longest, 0))
            padded.append(F.pad(frames[start : start + longest], (0, 0, 0, max(longest - len(frames), 0))))
            lengths.append(len(frames))
        return torch.stack(padded), torch.tensor(lengths)


def encode(layer: nn.Module, frames: Tensor, lengths: Tensor) -> Tensor:
    """Return a unit vector for each of (B, T, C) padded videos."""
    padding = torch.arange(frames.shape[1], device=frames.device) >= lengths[:, None]
    return F.normalize(layer(frames, src_key_padding_mask=padding).masked_fill(padding[..., None], 0).sum(1))


def circle_loss(logits: Tensor) -> Tensor:
    """Return Circle loss as the authors compute it, with row 0 in the place of the positives."""
    scale = (logits.detach() + 0.25).clamp(min=0)
    scale[0] = (1.25 - logits[0].detach()).clamp(min=0)
    margins = torch.full_like(logits, 0.25)
    margins[0] = 0.75
    return F.cross_entropy(256 * scale * (logits - margins), logits.new_zeros(len(logits), dtype=torch.int64))


def train(files: Sequence[str], config: TcaConfig, precision: str) -> None:
    """Train for the steps of `config` on the HDF5 file that `files` names."""
    device = pick_device()
    samples = Samples(files[0], config)
    width = samples.stored[samples.ids[0]].shape[1]
    bank_size = config.contrast.bank_size or 0
    feedforward_width = config.network.feedforward_width or 0
    encoder = nn.TransformerEncoderLayer(width, 8, feedforward_width, 0.2, batch_first=True).to(device)
    key_encoder = copy.deepcopy(encoder)
    bank = F.normalize(torch.randn(width, bank_size, device=device), dim=0)
    pointer = 0
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-5, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for frames, lengths in load(samples, config):
        frames = frames.to(device)
        lengths = lengths.to(device)
        with autocast(device, precision):
            queries = encode(encoder, frames[:, 0], lengths[:, 0])
            with torch.no_grad():
                for key_weight, weight in zip(key_encoder.parameters(), encoder.parameters(), strict=True):
                    key_weight.copy_(0.999 * key_weight + 0.001 * weight)
                positives = encode(key_encoder, frames[:, 1], lengths[:, 1])
                negatives = encode(key_encoder, frames[:, 2:].flatten(0, 1), lengths[:, 2:].flatten())
        queries = queries.float()
        cosines = torch.cat([(queries * positives).sum(1, keepdim=True), queries @ bank.clone()], 1)
        loss = circle_loss(cosines / 0.07)
        bank[:, pointer : pointer + len(negatives)] = negatives.T[:, : bank_size - pointer]
        pointer = min(pointer + len(negatives), bank_size) % bank_size
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
