"""An encoder, a key encoder that follows it, and a bank of negatives (He et al. 2020)."""

import copy

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import all_stack, process_count
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.nn.frozen import move_towards
from ssl_models.nn.precision import unit_length
from ssl_models.video.features.packing import Packed

NOBODY = -1


class Tca(nn.Module):
    """The bank is a frozen parameter: a checkpoint holds it, but no step copies or broadcasts it as a buffer."""

    def __init__(self, encoder: VideoEncoder, loss: ContrastiveLoss, bank_size: int, key_momentum: float) -> None:
        super().__init__()
        self.encoder, self.key_encoder = encoder, copy.deepcopy(encoder).requires_grad_(False)
        self.loss, self.key_momentum = loss, key_momentum
        self.bank = nn.Parameter(unit_length(torch.randn(bank_size, encoder.spec.width)), requires_grad=False)
        self.bank_families = nn.Parameter(torch.full((bank_size,), NOBODY), requires_grad=False)

    def forward(self, anchors: Packed, positives: Packed, families: Tensor, first_row: Tensor) -> dict[str, Tensor]:
        """`families`, (B,), names the videos that each anchor is related to. They are no negatives for it."""
        queries = self.encoder.videos(anchors)
        with torch.no_grad():
            keys = self.key_encoder.videos(positives)
        with torch.autocast(queries.device.type, enabled=False):
            cosines = self.cosines(queries, keys)
            loss = self.loss(cosines, first_row, families[:, None] == self.bank_families)
        return {"loss": loss, "positive_cosine": cosines[:, 0].detach().mean()}

    def cosines(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.bank.T], 1)

    @torch.no_grad()
    def encode_keys(self, videos: Packed) -> Tensor:
        return self.key_encoder.videos(videos)

    @torch.no_grad()
    def remember(self, keys: Tensor, families: Tensor, step: int, applied: Tensor) -> None:
        """Put a step's negatives of all processes into the bank, after those of the earlier steps.

        `keys` is (micro-batches, n, D) and `families` (micro-batches, n). The bank wraps around, and keeps the newest.
        """
        keys, families = (all_stack(x, process_count()).transpose(0, 1).flatten(0, 2) for x in (keys, families))
        size, lost = len(self.bank), max(len(keys) - len(self.bank), 0)
        slots = (torch.arange(lost, len(keys), device=keys.device) + step * len(keys) % size) % size
        is_usable = applied & keys.isfinite().all()
        for stored, new in ((self.bank, keys), (self.bank_families, families)):
            stored.index_copy_(0, slots, torch.where(is_usable, new[lost:].to(stored.dtype), stored[slots]))

    def follow(self, applied: Tensor) -> None:
        """Move the key encoder's weights towards the encoder's."""
        share = applied.to(self.bank.dtype) * (1 - self.key_momentum)
        move_towards(list(self.key_encoder.parameters()), list(self.encoder.parameters()), share)
