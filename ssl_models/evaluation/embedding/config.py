"""The settings of embed_images.py, and those that it shares with other jobs on every image of a source."""

from dataclasses import dataclass, field

from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.fields import require_range
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.evaluation.network_config import NetworkConfig


@dataclass(frozen=True, kw_only=True)
class EveryImageConfig:
    """The images that a network is applied to."""

    data: str
    """The images, in any form that the training scripts take."""

    split: str | None = None
    """Take only this split. Unset: all of them."""

    image_column: str | None = None
    """The column of a table that holds the images. Unset: found by its type or name."""

    name_pattern: str | None = None
    """A regular expression that is searched for in each path. Its named groups label, group and split give those."""

    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match any of these globs, such as '*.png' or drafts."""

    batch_size: int | None = None
    """Images that the network takes at once, over all processes."""

    num_workers: int | None = None
    """Decoding workers for each process. Unset: from the device and the number of cores."""

    max_broken_share: float = 0.01
    """Stop once more than this share of the images has proved unreadable. Ten files are always tolerated."""

    tile_size: int | None = None
    """Cut each image into square tiles of this side, at full resolution, and embed each of those."""

    pixels: PixelsConfig = field(default_factory=PixelsConfig)

    def __post_init__(self) -> None:
        require_range(self, "batch_size", low=1)

    @property
    def source(self) -> DataConfig:
        """The settings that say how to open and read the images."""
        return DataConfig(
            data=self.data,
            image_column=self.image_column,
            name_pattern=self.name_pattern,
            exclude=self.exclude,
            tile_size=self.tile_size,
            pixels=self.pixels,
            num_workers=self.num_workers,
            max_broken_share=self.max_broken_share,
        )


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig(EveryImageConfig):
    """The images to embed, the network, and where the embeddings go."""

    output_dir: str | None = None
    """Where the embeddings are written; the same command again resumes there. Unset: runs/embeddings-DATA."""

    shard_size: int = 100_000
    """Images in one file."""

    show_neighbours: int = 0
    """Draw this many images, each with its nearest neighbours, into neighbours.png."""

    show_dense: int = 0
    """Draw this many images, each above its feature map as colours, into dense.png."""

    network: NetworkConfig = field(default_factory=NetworkConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "shard_size", low=1)
        require_range(self, "show_neighbours", "show_dense", low=0, high=64)
