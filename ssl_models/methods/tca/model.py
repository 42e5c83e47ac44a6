"""TCA's training model: an encoder, a key encoder that follows it, and a bank of negatives (He et al. 2020)."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import all_stack, process_count
from ssl_models.methods.tca.config import ContrastConfig
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.nn.frozen import move_towards
from ssl_models.nn.precision import unit_length
from ssl_models.video.features.packing import Packed

_NO_FAMILY = -1
"""The family of the random vectors that the bank begins with."""


class Tca(nn.Module):
    """Pulls an anchor's vector towards its positive's, and away from the bank of recent negatives.

    To train with another loss, subclass it and override `loss`. After each optimizer step, call `remember` and then
    `follow`.
    """

    def __init__(self, encoder: VideoEncoder, loss: ContrastiveLoss, bank_size: int, key_momentum: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.contrastive_loss = loss
        self.key_momentum = key_momentum
        # As frozen parameters these are in a checkpoint, but no step copies or broadcasts them, as it would buffers.
        self.bank = nn.Parameter(unit_length(torch.randn(bank_size, encoder.spec.width)), requires_grad=False)
        self.bank_families = nn.Parameter(torch.full((bank_size,), _NO_FAMILY), requires_grad=False)

    @classmethod
    def from_config(cls, encoder: VideoEncoder, config: ContrastConfig) -> Self:
        """Create the model from the encoder and the `contrast` settings that `build_video_encoder` returned."""
        settings = {name: getattr(config, name) for name in ("temperature", "margin", "gamma")}
        loss = ContrastiveLoss(
            name=config.loss, **{name: value for name, value in settings.items() if value is not None}
        )
        return cls(encoder, loss, config.bank_size or 0, config.key_momentum)

    def forward(self, anchors: Packed, positives: Packed, families: Tensor, is_first_row: Tensor) -> dict[str, Tensor]:
        """Embed B anchors and their positives, and return what `loss` makes of them."""
        queries = self.encoder.videos(anchors)
        with torch.no_grad():
            keys = self.key_encoder.videos(positives)
        with torch.autocast(queries.device.type, enabled=False):
            return self.loss(queries, keys, families, is_first_row)

    def loss(self, queries: Tensor, keys: Tensor, families: Tensor, is_first_row: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" to minimise, and further scalars to log. It runs without autocast.

        Args:
            queries: (B, D) unit vectors of the anchors.
            keys: (B, D) unit vectors of their positives, without a gradient.
            families: (B,) numbers that related videos share. An anchor's family is no negative for it.
            is_first_row: (B,), true for row 0 of the step's whole batch; see `ContrastiveLoss`.
        """
        cosines = self.cosines(queries, keys)
        is_related = families[:, None] == self.bank_families
        loss = self.contrastive_loss(cosines, is_first_row, left_out=is_related)
        return {"loss": loss, "positive_cosine": cosines[:, 0].detach().mean()}

    def cosines(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return (B, 1 + K): each query's cosine with its key, and then with the bank."""
        return torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.bank.T], 1)

    @torch.no_grad()
    def encode_keys(self, videos: Packed) -> Tensor:
        """Return the key encoder's (B, D) unit vectors."""
        return self.key_encoder.videos(videos)

    @torch.no_grad()
    def remember(self, keys: Tensor, families: Tensor, step: int, applied: Tensor) -> None:
        """Put a step's negatives of all processes into the bank, which wraps around and keeps the newest.

        Args:
            keys: (micro-batches, n, D) vectors of this process's negatives.
            families: (micro-batches, n), their families.
            step: The step's index, which decides the slots.
            applied: Whether the optimizer took the step. If not, or if a key is not finite, the bank stays as it is.
        """
        keys = _of_whole_batch(keys)
        families = _of_whole_batch(families)
        size = len(self.bank)
        overflow = max(len(keys) - size, 0)
        first_slot = step * len(keys) % size
        slots = (torch.arange(overflow, len(keys), device=keys.device) + first_slot) % size
        is_usable = applied & keys.isfinite().all()  # A tensor, so that the host need not wait for the device.
        for stored, new in ((self.bank, keys), (self.bank_families, families)):
            stored.index_copy_(0, slots, torch.where(is_usable, new[overflow:].to(stored.dtype), stored[slots]))

    def follow(self, applied: Tensor) -> None:
        """Move the key encoder's weights towards the encoder's, if the optimizer `applied` the step."""
        share = applied.to(self.bank.dtype) * (1 - self.key_momentum)
        move_towards(list(self.key_encoder.parameters()), list(self.encoder.parameters()), share)


def _of_whole_batch(values: Tensor) -> Tensor:
    """Gather (micro-batches, n, ...) from all processes, and flatten it by micro-batch, then process, then row."""
    return all_stack(values, process_count()).transpose(0, 1).flatten(0, 2)
