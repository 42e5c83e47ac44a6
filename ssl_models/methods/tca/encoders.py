"""From frame features to a vector for each video. The tensors have the names of the authors' checkpoints."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.nn.precision import at_least_float32, unit_length
from ssl_models.video.features.packing import Packed, pack_padded


class VideoEncoder(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, C) and (B,) -> unit vectors (B, D). What lies beyond a video's length has no effect."""
        return self.videos(self._packed(frames, lengths))

    def encode_frames(self, frames: Tensor, lengths: Tensor) -> list[Tensor]:
        """For each video, a unit row for each of its frames or, from a VLAD, for each cluster."""
        packed = self._packed(frames, lengths)
        counts = packed.valid.sum(1).tolist() if self.spec.keeps_time else self.spec.clusters
        return list(self.rows(self.contextualize(packed)).split(counts))

    def _packed(self, frames: Tensor, lengths: Tensor) -> Packed:
        lengths, width = torch.as_tensor(lengths), self.spec.frame_width
        if frames.ndim != 3 or frames.shape[2] != width or lengths.shape != frames.shape[:1] or (lengths < 1).any():
            raise UserError(
                f"This encoder takes frames of (B, T, {width}) and B lengths of 1 or more, "
                f"not {tuple(frames.shape)} and {lengths.tolist()}."
            )
        return pack_padded(frames.to(next(self.parameters()).dtype), lengths)

    def videos(self, packed: Packed) -> Tensor:
        return self.pool(self.contextualize(packed), packed)

    def contextualize(self, packed: Packed) -> Tensor:
        """What `pool` and `rows` both start from."""
        raise NotImplementedError

    def pool(self, context: Tensor, packed: Packed) -> Tensor:
        precise = at_least_float32(context)
        return self.rows(packed.spread(precise).sum(1))

    def rows(self, context: Tensor) -> Tensor:
        return unit_length(context)


class Transformer(VideoEncoder):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        width = spec.frame_width
        layers = [_Layer(width, spec.heads, spec.feedforward_width, spec.dropout) for _ in range(spec.layers)]
        self.layers = nn.ModuleList(layers)
        for layer in layers if spec.identity_start else ():
            for parameter in (*layer.self_attn.out_proj.parameters(), *layer.linear2.parameters()):
                nn.init.zeros_(parameter)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) if spec.mlp else None

    def contextualize(self, packed: Packed) -> Tensor:
        # A unit vector's values are so small that a few steps on the biases would drown them.
        x = packed.frames * self.spec.frame_width**0.5 if self.spec.identity_start else packed.frames
        for layer in self.layers:
            x = layer(x, packed)
        return x

    def rows(self, context: Tensor) -> Tensor:
        return unit_length(context) if self.mlp is None else unit_length(self.mlp(unit_length(context)))


class _Layer(nn.TransformerEncoderLayer):
    """torch's own layer and first weights. Only attention itself sees padding."""

    def forward(self, x: Tensor, packed: Packed) -> Tensor:  # type: ignore[override]
        attention = self.self_attn
        qkv = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)[packed.slots]
        query, key, value = qkv.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        dropout = attention.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, packed.valid[:, None, None], dropout)
        x = self.norm1(x + self.dropout1(attention.out_proj(packed.gather(mixed.transpose(1, 2).flatten(2)))))
        return self.norm2(x + self.dropout2(self.linear2(self.dropout(self.linear1(x).relu()))))


class Recurrent(VideoEncoder):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        kind, dropout = nn.LSTM if spec.encoder == "lstm" else nn.GRU, spec.dropout if spec.layers > 1 else 0
        self.bn1 = nn.BatchNorm1d(spec.frame_width)
        self.rnn = kind(spec.frame_width, spec.output_width, spec.layers, batch_first=True, dropout=dropout)

    def contextualize(self, packed: Packed) -> Tensor:
        x = packed.spread(self.bn1(packed.frames))
        # Asked for bf16, autocast would run cuDNN's RNN in fp16 with no loss scaling. Most CPUs have neither kernel.
        stays = x.is_cuda and torch.get_autocast_dtype("cuda") == torch.float16
        with nullcontext() if stays else torch.autocast(x.device.type, enabled=False):
            return packed.gather(self.rnn(x)[0])  # It runs forwards, so padding changes no earlier output.


class _Vlad(VideoEncoder):
    """Its context is (B, clusters, width): each cluster's residual, at unit length."""

    def __init__(self, spec: EncoderSpec, width: int) -> None:
        super().__init__(spec)
        self.centroids = nn.Parameter(torch.rand(spec.clusters, width))
        flat, outputs = spec.clusters * width, spec.output_width
        self.bn2, self.dropout, self.fc1 = nn.BatchNorm1d(flat), nn.Dropout(spec.dropout), nn.Linear(flat, outputs)
        self.bn3, self.fc2 = nn.BatchNorm1d(outputs), nn.Linear(outputs, outputs // 8)
        self.bn4, self.fc3 = nn.BatchNorm1d(outputs // 8), nn.Linear(outputs // 8, outputs)

    def residuals(self, shares: Tensor, x: Tensor) -> Tensor:
        """shares: (B, T, clusters), zero in the padding. x: (B, T, width)."""
        return unit_length(shares.mT @ x - shares.sum(1)[..., None] * self.centroids)

    def pool(self, context: Tensor, packed: Packed) -> Tensor:
        hidden = self.bn3(self.fc1(self.dropout(self.bn2(context.flatten(1)))))
        return unit_length(hidden * self.fc3(self.bn4(self.fc2(hidden)).relu()).sigmoid())

    def rows(self, context: Tensor) -> Tensor:
        return context.flatten(0, 1)


class NetVlad(_Vlad):
    """Arandjelović et al. 2016."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec, spec.frame_width)
        self.bn1, self.conv = nn.BatchNorm1d(spec.frame_width), nn.Linear(spec.frame_width, spec.clusters)
        with torch.no_grad():
            self.conv.weight.copy_(2 * self.centroids)
            self.conv.bias.copy_(-self.centroids.norm(dim=1))

    def contextualize(self, packed: Packed) -> Tensor:
        x = self.bn1(packed.frames)
        x = unit_length(x) if self.spec.normalize_input else x
        return self.residuals(packed.spread(self.conv(x).softmax(1)), packed.spread(x))


class NextVlad(_Vlad):
    """Lin, Xiao and Fan 2018. Its groups are interleaved, and count as further frames."""

    def __init__(self, spec: EncoderSpec) -> None:
        wide = spec.expansion * spec.frame_width
        super().__init__(spec, wide // spec.groups)
        self.conv1, self.conv2 = nn.Linear(spec.frame_width, wide), nn.Linear(wide, spec.groups)
        self.conv3 = nn.Linear(wide, spec.clusters * spec.groups, bias=False)
        self.bn1 = nn.BatchNorm1d(spec.clusters * spec.groups)

    def contextualize(self, packed: Packed) -> Tensor:
        wide, groups = (
            self.conv1(unit_length(packed.frames) if self.spec.normalize_input else packed.frames),
            self.spec.groups,
        )
        shares = self.bn1(self.conv3(wide)).unflatten(1, (-1, groups)).softmax(1) * self.conv2(wide).sigmoid()[:, None]
        shares, wide = (packed.spread(x).unflatten(2, (-1, groups)).mT.flatten(1, 2) for x in (shares.flatten(1), wide))
        return self.residuals(shares, wide)


_KINDS: Mapping[str, type] = {
    "transformer": Transformer,
    "lstm": Recurrent,
    "gru": Recurrent,
    "netvlad": NetVlad,
    "nextvlad": NextVlad,
}


def create_encoder(spec: EncoderSpec) -> VideoEncoder:
    if spec.heads and spec.frame_width % spec.heads:
        raise UserError(f"--heads is {spec.heads}, which does not divide the features' width, {spec.frame_width}.")
    if spec.groups and spec.expansion * spec.frame_width % spec.groups:
        raise UserError(f"--groups is {spec.groups}, which does not divide {spec.expansion} x {spec.frame_width}.")
    return _KINDS[spec.encoder](spec)
