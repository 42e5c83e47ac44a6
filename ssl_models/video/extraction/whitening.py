"""PCA whitening of frame features."""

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
from ssl_models.video.features.store import FORMAT_VERSION
from ssl_models.video.features.videos import Videos
from ssl_models.weights.files import read_metadata, read_weights

ROWS_OF_A_VIDEO = 10
_ROWS_FOR_A_DIMENSION = 10
_SMALLEST_VARIANCE, _VIDEOS_AT_ONCE, _MOST_BYTES = 1e-9, 256, 1 << 31


@dataclass(frozen=True)
class Whitening:
    mean: Tensor
    """(D,)."""
    axes: Tensor
    """(D, k), of unit length."""
    variances: Tensor
    """(k,), falling."""

    def __call__(self, frames: Tensor) -> Tensor:
        """(N, D) -> unit rows (N, k)."""
        centred = frames.to(self.mean) - self.mean
        return F.normalize(centred @ self.axes * self.variances.clamp(min=_SMALLEST_VARIANCE).rsqrt())

    def to(self, device: torch.device) -> "Whitening":
        return Whitening(*(x.to(device) for x in vars(self).values()))

    def to_bytes(self) -> bytes:
        tensors = {name: x.cpu().contiguous() for name, x in vars(self).items()}
        return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION)})

    def digest(self) -> str:
        return hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in vars(self).values())).hexdigest()[:16]


def read_whitening(file: Path) -> Whitening:
    """Ours, or the authors' .npz with U, lams and mu."""
    try:
        if file.suffix.lower() == ".safetensors":
            check_format_version(read_metadata(file).get("format_version"), FORMAT_VERSION, file)
            found = Whitening(**read_weights(file)[0])
        else:
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                    raise ValueError(f"it holds more than {_MOST_BYTES:,} bytes")
            with np.load(file, allow_pickle=False) as stored:
                mean, axes, variances = (
                    torch.from_numpy(stored[x].real.astype(np.float32)) for x in ("mu", "U", "lams")
                )
            found = Whitening(mean.flatten(), axes, variances.flatten())
        if found.axes.shape != (len(found.mean), len(found.variances)) or not math.isfinite(
            sum(x.sum() for x in vars(found).values())
        ):
            raise ValueError("its shapes do not agree, or it is not finite")
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} holds no whitening, such as a .npz with U, lams and mu: {error}") from None
    return found


def fit(parts: Iterable[Tensor], components: int, videos: int | None = None) -> Whitening:
    """In one pass over (n, D) parts, and in the memory of one (D, D) matrix.

    With the number of `videos`, a fit on too few rows is drawn towards no whitening. Plain whitening would blow up
    their noise, and leave all those frames equally far apart.
    """
    count, sums, products = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for part in parts:
        rows = part.double()
        count, sums, products = count + len(rows), sums + rows.sum(0), products + rows.T @ rows
    mean = sums / count
    variances, axes = torch.linalg.eigh((products - count * mean.outer(mean)) / max(count - 1, 1))
    if videos is not None:
        doubt = max(0.0, 1 - count / (_ROWS_FOR_A_DIMENSION * len(mean)))
        variances = variances.lerp(variances.mean(), doubt)
        mean = mean * (1 - doubt / (videos + 1))  # Or a lone video would lose what makes it that video.
    kept = variances.flip(0)[:components].clamp(min=_SMALLEST_VARIANCE)
    return Whitening(mean.float().cpu(), axes.flip(1)[:, :components].float().cpu(), kept.float().cpu())


def fit_to_videos(videos: Videos, components: int, device: torch.device) -> Whitening:
    """On ten frames of each video, drawn with replacement."""
    indices = without_repeats(videos, videos.without_copies())

    def drawn(index: int) -> Tensor:
        key = zlib.crc32(videos.ids[index].encode(errors="surrogateescape"))
        return videos.frames(index)[hash_keys(Purpose.SUBSET, key, np.arange(ROWS_OF_A_VIDEO)) % videos.lengths[index]]

    place = device if device.type == "cuda" else "cpu"
    parts = np.array_split(indices, math.ceil(len(indices) / _VIDEOS_AT_ONCE))
    return fit((torch.cat([drawn(index) for index in part]).to(place) for part in parts), components, len(indices))
