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
    def __init__(self, file: str, config: TcaConfig) -> None:
        self.stored, self.sampling = h5py.File(file), config.sampling
        self.pairs = [line.split(",") for line in Path(str(config.data.pairs)).read_text().split()]
        self.ids = list(self.stored)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        longest, padded, lengths = self.sampling.max_frames, [], []
        for name in [*self.pairs[index], *random.sample(self.ids, self.sampling.negatives or 0)]:
            frames = torch.from_numpy(self.stored[name][:])
            start = random.randint(0, max(len(frames) - longest, 0))
            padded.append(F.pad(frames[start : start + longest], (0, 0, 0, max(longest - len(frames), 0))))
            lengths.append(len(frames))
        return torch.stack(padded), torch.tensor(lengths)


def encode(layer: nn.Module, frames: Tensor, lengths: Tensor) -> Tensor:
    padding = torch.arange(frames.shape[1], device=frames.device) >= lengths[:, None]
    return F.normalize(layer(frames, src_key_padding_mask=padding).masked_fill(padding[..., None], 0).sum(1))


def circle_loss(logits: Tensor) -> Tensor:
    scale = (logits.detach() + 0.25).clamp(min=0)
    scale[0] = (1.25 - logits[0].detach()).clamp(min=0)
    margins = torch.full_like(logits, 0.25)
    margins[0] = 0.75
    return F.cross_entropy(256 * scale * (logits - margins), logits.new_zeros(len(logits), dtype=torch.int64))


def train(files: Sequence[str], config: TcaConfig, precision: str) -> None:
    device, samples = pick_device(), Samples(files[0], config)
    width, size = samples.stored[samples.ids[0]].shape[1], config.contrast.bank_size or 0
    layer = nn.TransformerEncoderLayer(width, 8, config.network.feedforward_width or 0, 0.2, batch_first=True).to(
        device
    )
    follower, bank = copy.deepcopy(layer), F.normalize(torch.randn(width, size, device=device), dim=0)
    optimizer, pointer = torch.optim.Adam(layer.parameters(), 1e-5, weight_decay=1e-4), 0
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for frames, lengths in load(samples, config):
        frames, lengths = frames.to(device), lengths.to(device)
        with autocast(device, precision):
            queries = encode(layer, frames[:, 0], lengths[:, 0])
            with torch.no_grad():
                for key, own in zip(follower.parameters(), layer.parameters(), strict=True):
                    key.copy_(0.999 * key + 0.001 * own)
                positives = encode(follower, frames[:, 1], lengths[:, 1])
                negatives = encode(follower, frames[:, 2:].flatten(0, 1), lengths[:, 2:].flatten())
        queries = queries.float()
        loss = circle_loss(torch.cat([(queries * positives).sum(1, keepdim=True), queries @ bank.clone()], 1) / 0.07)
        bank[:, pointer : pointer + len(negatives)] = negatives.T[:, : size - pointer]
        pointer = min(pointer + len(negatives), size) % size
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
