"""Swin's attention in shifted windows (Liu et al. 2021), with PGT's prompts (Lu et al. 2024).

Unlike timm's, it pads before it rolls, as the authors' checkpoints need.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MASKED_LOGIT = -100.0
_MOST_HEADS = 65_535
"""A GPU's attention kernel gives each head a place on one axis of its grid, which ends there."""


class WindowAttention(nn.Module):
    """Self-attention within square windows of a map, with a learned bias for each relative position.

    Args:
        width: The channels of a map.
        heads: The number of attention heads.
        window: The side of a window.
        side: The shorter side of the maps that it is trained on. Where one window covers that, nothing shifts.
        shifted: Whether the windows are moved by half their side.
        dropout: The dropout of the output.
        attention_dropout: The dropout of the attention weights.
    """

    position_index: Tensor
    """(tokens, tokens): the row of the bias table for each pair of a window's tokens."""

    def __init__(
        self, width: int, heads: int, window: int, side: int, shifted: bool, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.window = min(window, side)
        self.shift = window // 2 if shifted and side > window else 0
        self.dropout = nn.Dropout(dropout)
        self.attention_dropout = attention_dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

        # A shrunk window uses the middle of the whole table, so that pretrained tables always fit.
        table_side = 2 * window - 1
        table = nn.init.trunc_normal_(torch.empty(table_side**2, heads), std=0.02)
        self.relative_position_bias_table = nn.Parameter(table)
        tokens = torch.arange(self.window**2)
        positions = tokens // self.window * table_side + tokens % self.window
        table_centre = table_side**2 // 2
        self.register_buffer("position_index", positions[:, None] - positions + table_centre, persistent=False)

    def forward(self, maps: Tensor, prompts: Tensor | None) -> Tensor:
        """Attend within the windows of (N, H, W, D) maps. Each row of the (T, P, D) prompts serves N / T of them."""
        count, height, width, channels = maps.shape
        window = self.window
        rows = (height + window - 1) // window
        columns = (width + window - 1) // window
        maps = F.pad(maps, (0, 0, 0, columns * window - width, 0, rows * window - height))
        if self.shift:
            maps = maps.roll((-self.shift, -self.shift), (1, 2))

        qkv = self.qkv(maps).view(count, rows, window, columns, window, 3, self.heads, -1)
        # Windows count as further heads, so one bias serves the whole batch: (3, N, windows * heads, tokens, d).
        qkv = qkv.permute(5, 0, 1, 3, 6, 2, 4, 7).reshape(3, count, rows * columns * self.heads, window * window, -1)
        query = qkv[0]
        keys_and_values = qkv[1:]
        bias = self._bias(rows, columns)
        if prompts is not None:
            prompt_keys_and_values = self._project_prompts(prompts, count, rows * columns)
            keys_and_values = torch.cat([keys_and_values, prompt_keys_and_values.to(qkv.dtype)], 3)
            # Not F.pad: for a padded lookup, torch 2.11's Inductor writes C++ that does not compile.
            bias = torch.cat([bias, bias.new_zeros(*bias.shape[:2], prompts.shape[1])], 2)
        key, value = keys_and_values.unbind()
        dropout = self.attention_dropout if self.training else 0.0
        attended = _attend(query, key, value, bias[None].to(query.dtype), dropout)

        # (N, windows * heads, tokens, d) -> (N, padded H, padded W, D)
        attended = attended.reshape(count, rows, columns, self.heads, window, window, -1).permute(0, 1, 4, 2, 5, 3, 6)
        attended = attended.reshape(count, rows * window, columns * window, channels)
        if self.shift:
            attended = attended.roll((self.shift, self.shift), (1, 2))
        return self.dropout(self.proj(attended[:, :height, :width]))

    def _project_prompts(self, prompts: Tensor, count: int, windows: int) -> Tensor:
        """Return the prompts' keys and values for `count` maps, as (2, N, windows * heads, P, d).

        A prompt's own output is discarded, so it needs no query, and it is the same in every window.
        """
        task_count, length, channels = prompts.shape
        projected = F.linear(prompts, self.qkv.weight[channels:], self.qkv.bias[channels:])
        projected = projected.view(task_count, 1, 1, length, 2, self.heads, -1).permute(4, 0, 1, 2, 5, 3, 6)
        expanded = projected.expand(-1, -1, count // task_count, windows, -1, -1, -1)  # (2, T, B, windows, heads, P, d)
        return expanded.reshape(2, count, windows * self.heads, length, -1)

    def _bias(self, rows: int, columns: int) -> Tensor:
        """Return the (windows * heads, tokens, tokens) position bias, which also masks what a shift has joined."""
        bias = self.relative_position_bias_table[self.position_index].permute(2, 0, 1)
        if not self.shift:
            return bias.repeat(rows * columns, 1, 1)
        wrapped_rows = self._is_wrapped(rows, bias.device)
        wrapped_columns = self._is_wrapped(columns, bias.device)
        # Tokens attend to each other only within one of the four regions that the roll has put side by side.
        region = 2 * wrapped_rows.view(rows, 1, -1, 1) + wrapped_columns.view(1, columns, 1, -1)
        region = region.view(rows * columns, 1, -1)
        is_masked = region[..., None] != region[..., None, :]
        return (bias + _MASKED_LOGIT * is_masked).flatten(0, 1)

    def _is_wrapped(self, windows: int, device: torch.device) -> Tensor:
        """Return 1 for the pixels along an axis that the roll has brought from its other end, and 0 for the others."""
        length = windows * self.window
        return (torch.arange(length, device=device) >= length - self.shift).long()


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """Run attention on (N, heads, tokens, d), in groups of heads if one kernel cannot take them all."""
    if query.shape[1] <= _MOST_HEADS:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)
    groups = zip(*(tensor.split(_MOST_HEADS, 1) for tensor in (query, key, value, bias)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(q, k, v, b, dropout) for q, k, v, b in groups], 1)
