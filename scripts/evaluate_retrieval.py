"""Score video retrieval by mAP and micro-AP: on FIVR, CC_WEB_VIDEO, EVVE, VCDB or your own labels.

accelerate launch scripts/evaluate_retrieval.py --data STORE --pairs labels.csv --weights RUN --similarity chamfer
"""

import sys
from dataclasses import dataclass
from typing import Literal

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_report
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import require_range
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.command.running import run_command
from ssl_models.video.retrieval.config import Similarity


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig:
    """The settings of evaluate_retrieval.py."""

    data: str
    """A feature store, or an HDF5 file of the authors' program."""

    pairs: str | None = None
    """A benchmark's .pickle file, a CSV file of pairs or of videos and their groups, folders, or copies. Unset: copies
    if the store has some, else folders."""

    dataset: Literal["fivr_5k", "fivr_200k", "cc_web_video", "evve", "vcdb"] | None = None
    """The benchmark. Unset: known by the annotation, and FIVR's version by the number of videos."""

    weights: str | None = None
    """A run of train_tca, or an imported checkpoint. Unset: the plain features. The videos that a run was trained on
    are left out."""

    similarity: Similarity = "cosine"
    """Compare the videos' vectors, which rank as by Euclidean distance, or their frames:
    from the query or both ways."""

    max_frames: int | None = None
    """A longer video gives this many frames, evenly spaced. Unset: all."""

    json: str | None = None
    """Also write the scores to this file."""

    max_broken_share: float = 0.01
    """Stop once more than this share of the videos has proved unusable, or a benchmark's are absent. Ten are always
    tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "max_frames", low=1)
        require_range(self, "max_broken_share", low=0, high=1)


def main(config: RetrievalConfig) -> None:
    from ssl_models.core.distributed import on_main
    from ssl_models.data.loading.broken import ALWAYS_TOLERATED, BrokenFiles
    from ssl_models.evaluation.report import report
    from ssl_models.methods.tca.matching import open_encoder
    from ssl_models.training.machine.hardware import make_accelerator
    from ssl_models.video.features.sources import open_videos
    from ssl_models.video.relations.sources import choose_pairs
    from ssl_models.video.retrieval.embedding import VideoEmbedder
    from ssl_models.video.retrieval.protocols import open_protocol
    from ssl_models.video.retrieval.scoring import score
    from ssl_models.video.retrieval.seen import read_seen, without_seen

    check_report(config.json)
    accelerator = make_accelerator(RunConfig(), exact=True)
    videos = open_videos(config.data)
    pairs = choose_pairs(config.pairs, videos)
    protocol = open_protocol(pairs, videos, "--pairs", config.dataset)
    listed = len(protocol.database) + protocol.absent
    if protocol.is_benchmark and protocol.absent > max(ALWAYS_TOLERATED, config.max_broken_share * listed):
        raise UserError(
            f"{config.data} lacks {protocol.absent:,} of the {listed:,} videos of {protocol.name}, so the scores would "
            f"not be that benchmark's. Extract them, or raise --max-broken-share from {config.max_broken_share:g}."
        )

    encoder = None if config.weights is None else open_encoder(config.weights, videos).to(accelerator.device)
    unseen, trained_on = without_seen(protocol, read_seen(config.weights))
    if unseen is None:
        raise UserError(
            f"--weights {config.weights} were trained on {trained_on:,} of the videos to score, and no related ones "
            "are left without those. Give other videos as --data, extracted with --like."
        )

    broken = BrokenFiles(config.max_broken_share, "It is left out.", "videos")
    embedder = VideoEmbedder(encoder, accelerator.device, config.max_frames, accelerator.autocast)
    scores = score(unseen, embedder, config.similarity, broken, micro=True)
    if "queries" not in scores:
        raise UserError("The encoder's outputs are not finite, so there are no scores.")
    if trained_on:
        # A command without --weights scores all videos, and so would be no fair comparison.
        plain_embedder = VideoEmbedder(None, accelerator.device, config.max_frames)
        plain = score(unseen, plain_embedder, config.similarity, broken)
        scores |= {f"plain_{name}": value for name, value in plain.items() if name.endswith("mAP")}
        scores["training_videos_left_out"] = trained_on
    subject = {"protocol": protocol.name, "weights": config.weights, "pairs": pairs, "similarity": config.similarity}
    on_main(lambda: report(subject, scores, config.json))


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(RetrievalConfig, sys.argv[1:], __doc__), resumable=False)
