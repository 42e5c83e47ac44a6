"""The settings of extract_video_features."""

from dataclasses import dataclass
from typing import Literal

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flag, require_range

DEFAULT_WEIGHTS = "resnet50.a1_in1k"
_DECIDED_BY_LIKE = ("weights", "backbone", "image_size", "pooling", "pca", "pca_components", "whiten")


@dataclass(frozen=True, kw_only=True)
class ExtractionConfig:
    """The settings of extract_video_features.py."""

    data: str
    """A folder of videos, at any depth, or one video."""

    output_dir: str | None = None
    """The feature store. The same command again finishes it, or adds what is new. Unset: runs/features-DATA."""

    weights: str | None = None
    """A ResNet: a pretraining run, a safetensors file, a timm name or a Hub id. The paper's is
    resnet50.tv_in1k. Unset: the store's own, else resnet50.a1_in1k, which is downloaded."""

    backbone: str | None = None
    """The architecture of a --weights file that does not say."""

    image_size: int | None = None
    """Side of the central crop of a frame. Unset: the store's own, else 224."""

    pooling: Literal["imac", "l3_irmac"] | None = None
    """Each stage's largest values over the whole frame, or over 3x3 regions. Unset: the store's own, else imac."""

    whiten: bool | None = None
    """Reduce and whiten the features by PCA. Unset: as in the store, else True."""

    pca_components: int | None = None
    """Values for each frame after whitening. Unset: 1,024, or all if the backbone gives fewer."""

    pca: str | None = None
    """Take the whitening from this .npz file of the authors' program. Unset: it is fitted on the first extraction."""

    like: str | None = None
    """Take the backbone, pooling and whitening from this store, so that one trained encoder serves both."""

    keep_whitening: bool = False
    """Add videos even if the store then has over ten times those that its whitening was fitted on. It is remembered."""

    copies: int = 0
    """Also store this many altered copies of each video, for training without labels. A search never returns them."""

    batch_size: int = 32
    """Frames that one device takes at once."""

    num_workers: int | None = None
    """Decoding workers for each process. Unset: from the device and the number of cores."""

    def __post_init__(self) -> None:
        require_range(self, "image_size", low=32, high=1024)
        require_range(self, "pca_components", "batch_size", low=1, high=8192)
        require_range(self, "copies", low=0, high=32)
        require_range(self, "num_workers", low=0, high=256)
        given = [name for name in _DECIDED_BY_LIKE if getattr(self, name) is not None]
        if self.like is not None and given:
            raise UserError(f"--like decides {flag(given[0])}. Leave out one of the two.")
        asks_for_whitening = self.pca is not None or self.pca_components is not None or self.keep_whitening
        if self.whiten is False and asks_for_whitening:
            raise UserError("--pca, --pca-components and --keep-whitening have no effect with --no-whiten.")
        if self.backbone is not None and self.weights is None:
            raise UserError("--backbone names the architecture of --weights. Add them.")
