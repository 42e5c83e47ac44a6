"""Find a video's copies, and videos of the same scene, in a feature store.

python scripts/search_videos.py --data STORE --query VIDEO --json hits.json

The first search embeds the store's videos, and keeps the result. Later ones embed only those that are new.
"""

import sys
from dataclasses import asdict, dataclass
from datetime import timedelta

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import require_range
from ssl_models.console import is_main_process
from ssl_models.errors import UserError
from ssl_models.methods.tca.spec import Similarity
from ssl_models.outputs import check_report, write_report
from ssl_models.training.command import run_command


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    data: str
    """A feature store, or an HDF5 file of the authors' program."""

    query: str
    """A video file, or the id of a stored video, which is then no hit itself."""

    weights: str | None = None
    """A run of train_tca, or an imported checkpoint. Unset: the plain features."""

    top: int = 10
    """Hits to show."""

    shortlist: int | None = None
    """The videos with the most similar vectors, whose frames are then compared. Unset: 500."""

    similarity: Similarity = "chamfer"
    """How much of the query a video shows; the mean of both directions; or only the vectors' cosine."""

    json: str | None = None
    """Also write the hits to this file, as a ranked list."""

    def __post_init__(self) -> None:
        require_range(self, "top", "shortlist", low=1)
        if self.similarity == "cosine" and self.shortlist is not None:
            raise UserError("--shortlist has no effect with --similarity cosine. Leave it out.")


def main(config: SearchConfig) -> None:
    import torch

    from ssl_models.evaluation.report import print_table
    from ssl_models.methods.tca.features.sources import open_videos
    from ssl_models.methods.tca.loading import open_encoder
    from ssl_models.methods.tca.retrieval.embedding import Embedder
    from ssl_models.methods.tca.retrieval.index import Index, read_query
    from ssl_models.training.installation import has_usable_gpu

    check_report(config.json)
    videos, device = open_videos(config.data), torch.device("cuda" if has_usable_gpu() else "cpu")
    torch.backends.cudnn.allow_tf32 = False  # As in extraction.
    encoder = None if config.weights is None else open_encoder(config.weights, videos.width, videos.identity).to(device)
    frames, times, own = read_query(config.query, videos, device)
    index = Index(videos, Embedder(encoder, device))
    hits = index.search(frames, times, config.top, config.shortlist or 500, config.similarity, own)
    rows = [
        [str(rank), hit.video, f"{hit.score:.3f}", clock(hit.video_span), clock(hit.query_span)]
        for rank, hit in enumerate(hits, 1)
    ]
    print_table(["", f"of {len(index):,} videos", config.similarity, "in it", "in the query"], rows)
    write_report(config.json, list(map(asdict, hits)))


def clock(span: tuple[float, float]) -> str:
    return "-".join(str(timedelta(seconds=round(time))).removeprefix("0:") for time in span)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(SearchConfig, sys.argv[1:], __doc__), resumable=False)
