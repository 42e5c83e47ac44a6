"""CLoVE's predictor, which gives each cell of a view the context of the others."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.nn.precision import unit_length


class CellAttention(nn.Module):
    """One multi-head self-attention layer over the cells of a view: no residual, position code or norm.

    With a `temperature` it is normalized attention, whose logits are cosine / temperature.
    """

    def __init__(self, width: int, heads: int, temperature: float | None = None, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = temperature
        self.dropout = dropout
        self.scale = (width // heads) ** -0.5 if temperature is None else 1 / temperature
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        # As nn.MultiheadAttention starts, which the authors use.
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.output.bias)

    def forward(self, cells: Tensor) -> Tensor:
        """Return the (B, N, D) cells in their context."""
        query, key, value = self._project(cells)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=self.scale)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def weights(self, cells: Tensor) -> Tensor:
        """Return (B, N, N): how much each row's cell attends to each column's, averaged over the heads."""
        query, key, _ = self._project(cells)
        return torch.softmax(query @ key.mT * self.scale, dim=-1).mean(1)

    def _project(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each (B, heads, N, D / heads)."""
        query, key, value = self.qkv(cells).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.temperature is not None:
            query = unit_length(query).to(value.dtype)
            key = unit_length(key).to(value.dtype)
        return query, key, value
