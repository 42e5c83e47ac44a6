"""PCA whitening of frame features: applying it, reading it and fitting it."""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.video.extraction.repeats import without_repeats
from ssl_models.video.features.shards import FORMAT_VERSION
from ssl_models.video.features.videos import Videos
from ssl_models.weights.files import read_metadata, read_weights

FRAMES_PER_VIDEO = 10
"""So many frames of each video enter a fit."""
_FRAMES_PER_DIMENSION = 10
"""A fit on fewer frames than this for each value of a frame is shrunk."""
_SMALLEST_VARIANCE = 1e-9
_VIDEOS_AT_ONCE = 256
_MAX_NPZ_BYTES = 1 << 31


@dataclass(frozen=True)
class Whitening:
    """A projection of D values onto their k principal axes, each scaled to unit variance."""

    mean: Tensor
    """(D,)."""
    axes: Tensor
    """(D, k), of unit length."""
    variances: Tensor
    """(k,), falling."""

    def __call__(self, frames: Tensor) -> Tensor:
        """Return whitened (N, k) unit rows for (N, D) frames."""
        projected = (frames.to(self.mean) - self.mean) @ self.axes
        return F.normalize(projected * self.variances.clamp(min=_SMALLEST_VARIANCE).rsqrt())

    def to(self, device: torch.device) -> "Whitening":
        """Return this whitening on `device`."""
        return Whitening(self.mean.to(device), self.axes.to(device), self.variances.to(device))

    def truncated(self, components: int) -> "Whitening":
        """Return the whitening onto only the first so many axes."""
        return Whitening(self.mean, self.axes[:, :components], self.variances[:components])

    def to_bytes(self) -> bytes:
        """Return the content of a safetensors file that `read_whitening` reads."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in vars(self).items()}
        return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION)})

    def digest(self) -> str:
        """Return a short text that changes with any value."""
        content = b"".join(tensor.cpu().numpy().tobytes() for tensor in vars(self).values())
        return hashlib.sha256(content).hexdigest()[:16]


def read_whitening(file: Path) -> Whitening:
    """Read a store's safetensors file, or the TCA authors' .npz file with U, lams and mu."""
    try:
        if file.suffix.lower() == ".safetensors":
            check_format_version(read_metadata(file).get("format_version"), FORMAT_VERSION, file)
            whitening = Whitening(**read_weights(file)[0])
        else:
            whitening = _read_npz(file)
        shapes_agree = whitening.axes.shape == (len(whitening.mean), len(whitening.variances))
        if not shapes_agree or not math.isfinite(sum(tensor.sum() for tensor in vars(whitening).values())):
            raise ValueError("its shapes do not agree, or it is not finite")
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} holds no whitening, such as a .npz with U, lams and mu: {error}") from None
    return whitening


def _read_npz(file: Path) -> Whitening:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_NPZ_BYTES:
            raise ValueError(f"it holds more than {_MAX_NPZ_BYTES:,} bytes")
    with np.load(file, allow_pickle=False) as stored:
        tensors = {name: torch.from_numpy(stored[name].real.astype(np.float32)) for name in ("mu", "U", "lams")}
    return Whitening(mean=tensors["mu"].flatten(), axes=tensors["U"], variances=tensors["lams"].flatten())


def fit(parts: Iterable[Tensor], components: int, videos: int | None = None) -> Whitening:
    """Fit a whitening in one pass over (n, D) parts, and in the memory of one (D, D) matrix.

    With the number of `videos`, a fit on too few rows is shrunk towards no whitening. Plain whitening would blow up
    their noise, and leave all those frames equally far apart.
    """
    count = 0
    sums = torch.zeros((), dtype=torch.float64)
    products = torch.zeros((), dtype=torch.float64)
    for part in parts:
        rows = part.double()
        count += len(rows)
        sums = sums + rows.sum(0)
        products = products + rows.T @ rows
    mean = sums / count
    covariance = (products - count * mean.outer(mean)) / max(count - 1, 1)
    variances, axes = torch.linalg.eigh(covariance)  # Rising.
    if videos is not None:
        shrinkage = max(0.0, 1 - count / (_FRAMES_PER_DIMENSION * len(mean)))
        variances = variances.lerp(variances.mean(), shrinkage)
        mean = mean * (1 - shrinkage / (videos + 1))  # Or a lone video would lose what makes it that video.
    variances = variances.flip(0)[:components].clamp(min=_SMALLEST_VARIANCE)
    axes = axes.flip(1)[:, :components]
    return Whitening(mean.float().cpu(), axes.float().cpu(), variances.float().cpu())


def fit_to_videos(videos: Videos, components: int, device: torch.device) -> Whitening:
    """Fit a whitening on a few frames of each video, drawn with replacement. Copies do not count."""
    indices = without_repeats(videos, videos.without_copies())

    def draw_frames(index: int) -> Tensor:
        key = zlib.crc32(videos.ids[index].encode(errors="surrogateescape"))
        numbers = hash_keys(Purpose.SUBSET, key, np.arange(FRAMES_PER_VIDEO)) % videos.lengths[index]
        return videos.frames(index)[numbers]

    float64_device = device if device.type == "cuda" else "cpu"
    blocks = np.array_split(indices, math.ceil(len(indices) / _VIDEOS_AT_ONCE))
    parts = (torch.cat([draw_frames(index) for index in block]).to(float64_device) for block in blocks)
    return fit(parts, components, len(indices))
