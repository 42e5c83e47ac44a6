"""Swin's attention in shifted windows (Liu et al. 2021), with PGT's prompts (Lu et al. 2024).

Unlike timm's, it pads before it rolls, as the authors' checkpoints need.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MASKED = -100.0
_MOST_HEADS = 65_535  # A GPU's attention kernel gives each head a place on one axis of its grid, which ends there.


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float) -> Tensor:
    if query.shape[1] <= _MOST_HEADS:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)
    groups = zip(*(x.split(_MOST_HEADS, 1) for x in (query, key, value, bias)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(q, k, v, b, dropout) for q, k, v, b in groups], 1)


class WindowAttention(nn.Module):
    """`side` is the shorter side of the maps that it is trained on. Where one window covers that, nothing shifts."""

    position_index: Tensor

    def __init__(
        self, width: int, heads: int, window: int, side: int, shifted: bool, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.heads, self.window = heads, min(window, side)
        self.shift = window // 2 if shifted and side > window else 0
        self.dropout, self.attention_dropout = nn.Dropout(dropout), attention_dropout
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        # A shrunk window uses the middle of the whole table, so that pretrained tables always fit.
        span = 2 * window - 1
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(span**2, heads), std=0.02))
        token = torch.arange(self.window**2)
        place = token // self.window * span + token % self.window
        self.register_buffer("position_index", place[:, None] - place + span**2 // 2, persistent=False)

    def forward(self, x: Tensor, prompts: Tensor | None) -> Tensor:
        """x: (N, H, W, D). prompts: (T, P, D), each row for the next N / T maps."""
        (count, height, width, channels), size = x.shape, self.window
        rows, columns = (height + size - 1) // size, (width + size - 1) // size
        x = F.pad(x, (0, 0, 0, columns * size - width, 0, rows * size - height))
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        qkv = self.qkv(x).view(count, rows, size, columns, size, 3, self.heads, -1)
        # Windows count as further heads, so one bias serves the whole batch: (3, N, windows * heads, tokens, d).
        qkv = qkv.permute(5, 0, 1, 3, 6, 2, 4, 7).reshape(3, count, rows * columns * self.heads, size * size, -1)
        query, keys_and_values = qkv[0], qkv[1:]
        bias = self._bias(rows, columns)
        if prompts is not None:
            extra = self._project(prompts, count, rows * columns)
            keys_and_values = torch.cat([keys_and_values, extra.to(qkv.dtype)], 3)
            # Not F.pad: for a padded lookup, torch 2.11's Inductor writes C++ that does not compile.
            bias = torch.cat([bias, bias.new_zeros(*bias.shape[:2], prompts.shape[1])], 2)
        key, value = keys_and_values.unbind()
        dropout = self.attention_dropout if self.training else 0.0
        x = _attend(query, key, value, bias[None].to(query.dtype), dropout)
        x = x.reshape(count, rows, columns, self.heads, size, size, -1).permute(0, 1, 4, 2, 5, 3, 6)
        x = x.reshape(count, rows * size, columns * size, channels)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        return self.dropout(self.proj(x[:, :height, :width]))

    def _project(self, prompts: Tensor, count: int, windows: int) -> Tensor:
        """A prompt's own output is discarded, so it is only a key and a value, the same in every window."""
        tasks, length, channels = prompts.shape
        projected = F.linear(prompts, self.qkv.weight[channels:], self.qkv.bias[channels:])
        projected = projected.view(tasks, 1, 1, length, 2, self.heads, -1).permute(4, 0, 1, 2, 5, 3, 6)
        spread = projected.expand(-1, -1, count // tasks, windows, -1, -1, -1)
        return spread.reshape(2, count, windows * self.heads, length, -1)

    def _bias(self, rows: int, columns: int) -> Tensor:
        """(windows * heads, tokens, tokens)."""
        bias = self.relative_position_bias_table[self.position_index].permute(2, 0, 1)
        if not self.shift:
            return bias.repeat(rows * columns, 1, 1)
        # Only a last window mixes pixels from both ends of an axis.
        down, across = (
            (torch.arange(count * self.window, device=bias.device) >= count * self.window - self.shift).long()
            for count in (rows, columns)
        )
        region = (2 * down.view(rows, 1, -1, 1) + across.view(1, columns, 1, -1)).view(rows * columns, 1, -1)
        return (bias + _MASKED * (region[..., None] != region[..., None, :])).flatten(0, 1)
