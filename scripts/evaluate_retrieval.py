"""Score video retrieval by mAP and micro-AP: on FIVR, CC_WEB_VIDEO, EVVE, VCDB or your own labels.

accelerate launch scripts/evaluate_retrieval.py --data STORE --pairs labels.csv --weights RUN --similarity chamfer
"""

import sys
from dataclasses import dataclass
from typing import Literal

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import require_range
from ssl_models.config.shared import RunConfig
from ssl_models.errors import UserError
from ssl_models.methods.tca.spec import Similarity
from ssl_models.outputs import check_report
from ssl_models.training.command import run_command


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig:
    data: str
    """A feature store, or an HDF5 file of the authors' program."""

    pairs: str | None = None
    """A benchmark's .pickle file, a CSV file of pairs or of videos and their groups, folders, or copies. Unset: copies
    if the store has some, else folders."""

    dataset: Literal["fivr_5k", "fivr_200k", "cc_web_video", "evve", "vcdb"] | None = None
    """Unset: known by the annotation, and FIVR's version by the number of videos."""

    weights: str | None = None
    """A run of train_tca, or an imported checkpoint. Unset: the plain features."""

    similarity: Similarity = "cosine"
    """Of the videos' vectors, which rank as by Euclidean distance; or of their frames, from the query or both ways."""

    max_frames: int | None = None
    """A longer video gives this many frames, evenly spaced. Unset: all."""

    json: str | None = None
    """Also write the scores to this file."""

    max_broken_share: float = 0.01
    """Stop once more than this share of the videos has proved unusable. Ten are always tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "max_frames", low=1)
        require_range(self, "max_broken_share", low=0, high=1)


def main(config: RetrievalConfig) -> None:
    from ssl_models.data.broken import BrokenFiles
    from ssl_models.distributed import on_main
    from ssl_models.evaluation.report import report
    from ssl_models.methods.tca.features.sources import open_videos
    from ssl_models.methods.tca.loading import open_encoder
    from ssl_models.methods.tca.pairs.sources import choose_pairs
    from ssl_models.methods.tca.retrieval.embedding import Embedder
    from ssl_models.methods.tca.retrieval.protocols import open_protocol
    from ssl_models.methods.tca.retrieval.scoring import score
    from ssl_models.training.hardware import make_accelerator

    check_report(config.json)
    accelerator, videos = make_accelerator(RunConfig(), exact=True), open_videos(config.data)
    protocol = open_protocol(pairs := choose_pairs(config.pairs, videos), videos, "--pairs", config.dataset)
    encoder = None if config.weights is None else open_encoder(config.weights, videos.width, videos.identity)
    embedder = Embedder(
        encoder and encoder.to(accelerator.device), accelerator.device, config.max_frames, accelerator.autocast
    )
    scores = score(
        protocol,
        embedder,
        config.similarity,
        BrokenFiles(config.max_broken_share, "It is left out.", "videos"),
        micro=True,
    )
    if "queries" not in scores:
        raise UserError("The encoder's outputs are not finite, so there are no scores.")
    subject = {"protocol": protocol.name, "weights": config.weights, "pairs": pairs, "similarity": config.similarity}
    on_main(lambda: report(subject, scores, config.json))


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(RetrievalConfig, sys.argv[1:], __doc__), resumable=False)
