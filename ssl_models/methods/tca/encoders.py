"""The encoders from frame features to a vector for each video. Their tensors have the authors' names.

Shapes: B videos of up to T frames, N frames in all, C values in a frame, D values in a vector.
"""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.nn.precision import at_least_float32, unit_length
from ssl_models.video.features.packing import Packed, pack_padded

_GATE_REDUCTION = 8
"""A VLAD's gate has a hidden layer this many times narrower than its output."""


class VideoEncoder(nn.Module):
    """Encodes videos as unit vectors. A subclass implements `contextualize`, and may change `pool` and `rows`."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """Return (B, D) unit vectors for (B, T, C) frames. What lies beyond the (B,) `lengths` has no effect."""
        return self.videos(self._check_and_pack(frames, lengths))

    def encode_frames(self, frames: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return for each video a unit row for each of its frames or, from a VLAD, for each cluster."""
        packed = self._check_and_pack(frames, lengths)
        rows_per_video = packed.valid.sum(1).tolist() if self.spec.keeps_time else self.spec.clusters
        return list(self.rows(self.contextualize(packed)).split(rows_per_video))

    def videos(self, packed: Packed) -> Tensor:
        """Return (B, D) unit vectors for packed videos."""
        return self.pool(self.contextualize(packed), packed)

    def contextualize(self, packed: Packed) -> Tensor:
        """Return the context that `pool` and `rows` both start from. Unless those are changed, it is (N, D)."""
        raise NotImplementedError

    def pool(self, context: Tensor, packed: Packed) -> Tensor:
        """Return (B, D) unit vectors, from the sum of each video's context."""
        return self.rows(packed.spread(at_least_float32(context)).sum(1))

    def rows(self, context: Tensor) -> Tensor:
        """Return the unit rows by which videos are compared frame by frame, one video after another."""
        return unit_length(context)

    def _check_and_pack(self, frames: Tensor, lengths: Tensor) -> Packed:
        lengths = torch.as_tensor(lengths)
        width = self.spec.frame_width
        shapes_fit = frames.ndim == 3 and frames.shape[2] == width and lengths.shape == frames.shape[:1]
        if not shapes_fit or (lengths < 1).any():
            raise UserError(
                f"This encoder takes frames of (B, T, {width}) and B lengths of 1 or more, "
                f"not {tuple(frames.shape)} and {lengths.tolist()}."
            )
        return pack_padded(frames.to(next(self.parameters()).dtype), lengths)


class Transformer(VideoEncoder):
    """TCA's encoder: self-attention among a video's frames, without positions."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        width = spec.frame_width
        layers = [_PackedLayer(width, spec.heads, spec.feedforward_width, spec.dropout) for _ in range(spec.layers)]
        self.layers = nn.ModuleList(layers)
        if spec.identity_start:
            for layer in layers:
                layer.zero_residual_branches()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) if spec.mlp else None

    def contextualize(self, packed: Packed) -> Tensor:
        hidden = packed.frames
        if self.spec.identity_start:
            # A unit vector's values are so small that a few steps on the biases would drown them.
            hidden = hidden * self.spec.frame_width**0.5
        for layer in self.layers:
            hidden = layer(hidden, packed)
        return hidden

    def rows(self, context: Tensor) -> Tensor:
        rows = unit_length(context)
        return rows if self.mlp is None else unit_length(self.mlp(rows))


class _PackedLayer(nn.TransformerEncoderLayer):
    """torch's layer and its first weights, on (N, C) packed frames. Only attention itself sees padding."""

    def zero_residual_branches(self) -> None:
        for parameter in (*self.self_attn.out_proj.parameters(), *self.linear2.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:  # type: ignore[override]
        hidden = self.norm1(hidden + self.dropout1(self._attend(hidden, packed)))
        feedforward = self.linear2(self.dropout(self.linear1(hidden).relu()))
        return self.norm2(hidden + self.dropout2(feedforward))

    def _attend(self, hidden: Tensor, packed: Packed) -> Tensor:
        attention = self.self_attn
        qkv = F.linear(hidden, attention.in_proj_weight, attention.in_proj_bias)[packed.slots]  # (B, T, 3 C)
        query, key, value = qkv.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, T, -1)
        dropout = attention.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, packed.valid[:, None, None], dropout)
        return attention.out_proj(packed.gather(attended.transpose(1, 2).flatten(2)))


class Recurrent(VideoEncoder):
    """An LSTM or a GRU over batch-normalised frames."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        rnn_class = nn.LSTM if spec.encoder == "lstm" else nn.GRU
        dropout = spec.dropout if spec.layers > 1 else 0
        self.bn1 = nn.BatchNorm1d(spec.frame_width)
        self.rnn = rnn_class(spec.frame_width, spec.output_width, spec.layers, batch_first=True, dropout=dropout)

    def contextualize(self, packed: Packed) -> Tensor:
        padded = packed.spread(self.bn1(packed.frames))
        # Asked for bf16, autocast would run cuDNN's RNN in fp16 with no loss scaling. Most CPUs have neither kernel.
        may_autocast = padded.is_cuda and torch.get_autocast_dtype("cuda") == torch.float16
        with nullcontext() if may_autocast else torch.autocast(padded.device.type, enabled=False):
            outputs, _ = self.rnn(padded)  # It runs forwards, so padding changes no earlier output.
            return packed.gather(outputs)


class _Vlad(VideoEncoder):
    """What both VLADs share. The context is (B, clusters, width): each cluster's residual, at unit length."""

    def __init__(self, spec: EncoderSpec, width: int) -> None:
        super().__init__(spec)
        flat_width = spec.clusters * width
        gate_width = spec.output_width // _GATE_REDUCTION
        self.centroids = nn.Parameter(torch.rand(spec.clusters, width))
        self.bn2 = nn.BatchNorm1d(flat_width)
        self.dropout = nn.Dropout(spec.dropout)
        self.fc1 = nn.Linear(flat_width, spec.output_width)
        self.bn3 = nn.BatchNorm1d(spec.output_width)
        self.fc2 = nn.Linear(spec.output_width, gate_width)
        self.bn4 = nn.BatchNorm1d(gate_width)
        self.fc3 = nn.Linear(gate_width, spec.output_width)

    def residuals(self, assignments: Tensor, frames: Tensor) -> Tensor:
        """Return the context of (B, T, width) frames. Their (B, T, clusters) assignments are zero in the padding."""
        return unit_length(assignments.mT @ frames - assignments.sum(1)[..., None] * self.centroids)

    def pool(self, context: Tensor, packed: Packed) -> Tensor:
        hidden = self.bn3(self.fc1(self.dropout(self.bn2(context.flatten(1)))))
        gate = self.fc3(self.bn4(self.fc2(hidden)).relu()).sigmoid()
        return unit_length(hidden * gate)

    def rows(self, context: Tensor) -> Tensor:
        return context.flatten(0, 1)


class NetVlad(_Vlad):
    """NetVLAD (Arandjelović et al. 2016): the frames' residuals from softly assigned centroids."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec, spec.frame_width)
        self.bn1 = nn.BatchNorm1d(spec.frame_width)
        self.conv = nn.Linear(spec.frame_width, spec.clusters)
        with torch.no_grad():
            self.conv.weight.copy_(2 * self.centroids)
            self.conv.bias.copy_(-self.centroids.norm(dim=1))

    def contextualize(self, packed: Packed) -> Tensor:
        frames = self.bn1(packed.frames)
        if self.spec.normalize_input:
            frames = unit_length(frames)
        assignments = self.conv(frames).softmax(1)
        return self.residuals(packed.spread(assignments), packed.spread(frames))


class NextVlad(_Vlad):
    """NeXtVLAD (Lin, Xiao and Fan 2018): a widened frame is split into groups, which count as further frames."""

    def __init__(self, spec: EncoderSpec) -> None:
        expanded_width = spec.expansion * spec.frame_width
        super().__init__(spec, expanded_width // spec.groups)
        self.conv1 = nn.Linear(spec.frame_width, expanded_width)
        self.conv2 = nn.Linear(expanded_width, spec.groups)
        self.conv3 = nn.Linear(expanded_width, spec.clusters * spec.groups, bias=False)
        self.bn1 = nn.BatchNorm1d(spec.clusters * spec.groups)

    def contextualize(self, packed: Packed) -> Tensor:
        frames = unit_length(packed.frames) if self.spec.normalize_input else packed.frames
        expanded = self.conv1(frames)
        assignments = self.bn1(self.conv3(expanded)).unflatten(1, (-1, self.spec.groups)).softmax(1)
        group_attention = self.conv2(expanded).sigmoid()
        assignments = (assignments * group_attention[:, None]).flatten(1)
        return self.residuals(self._groups_as_frames(assignments, packed), self._groups_as_frames(expanded, packed))

    def _groups_as_frames(self, rows: Tensor, packed: Packed) -> Tensor:
        """Turn (N, width * groups), in which the groups are interleaved, into (B, T * groups, width)."""
        return packed.spread(rows).unflatten(2, (-1, self.spec.groups)).mT.flatten(1, 2)


_CLASSES: Mapping[str, type[VideoEncoder]] = {
    "transformer": Transformer,
    "lstm": Recurrent,
    "gru": Recurrent,
    "netvlad": NetVlad,
    "nextvlad": NextVlad,
}


def create_encoder(spec: EncoderSpec) -> VideoEncoder:
    """Create an encoder with new weights, or raise `UserError` for sizes that do not fit the features."""
    if spec.heads and spec.frame_width % spec.heads:
        raise UserError(f"--heads is {spec.heads}, which does not divide the features' width, {spec.frame_width}.")
    if spec.groups and spec.expansion * spec.frame_width % spec.groups:
        raise UserError(f"--groups is {spec.groups}, which does not divide {spec.expansion} x {spec.frame_width}.")
    return _CLASSES[spec.encoder](spec)
