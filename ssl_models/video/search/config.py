"""The settings of search_videos."""

from dataclasses import dataclass
from typing import Literal

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import require_range


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The settings of search_videos.py."""

    data: str
    """A feature store, or an HDF5 file of the authors' program."""

    query: tuple[str, ...]
    """One or more video files, folders of them, or exact ids of stored videos. A stored video is no hit itself."""

    json: str | None = None
    """Also write the hits to this file, as a ranked list."""

    html: str | None = None
    """Also draw the matches into this file, to look at in a browser."""

    top: int = 10
    """Hits to show for each query."""

    false_alarms: float | None = None
    """The share of queries without a copy that may get a match. Unset: 0.05."""

    threshold: float | None = None
    """The score above which a hit is a match. Unset: calibrated on the store for --false-alarms."""

    similarity: Literal["shared", "chamfer", "symmetric_chamfer", "cosine"] = "shared"
    """Rank by the best stretch that two videos share; by how much of the query a video shows; by the mean of both
    directions of that; or only by the cosine of their vectors."""

    shortlist: int | None = None
    """How many of the likeliest videos are compared frame by frame. Unset: 500."""

    weights: str | None = None
    """A run of train_tca, or an imported checkpoint. Unset: the plain features."""

    def __post_init__(self) -> None:
        if isinstance(self.query, str):
            object.__setattr__(self, "query", (self.query,))
        if not self.query:
            raise UserError("--query needs at least one video.")
        require_range(self, "top", "shortlist", low=1)
        require_range(self, "false_alarms", low=0.001, high=0.5)
        require_range(self, "threshold", low=0, high=1, above=True)
        if self.similarity == "cosine" and self.shortlist is not None:
            raise UserError("--shortlist has no effect with --similarity cosine. Leave it out.")
        if self.threshold is not None and self.false_alarms is not None:
            raise UserError("--threshold and --false-alarms both say what a match is. Keep one.")
