"""The evaluations made during training, and what they say."""

from functools import cached_property

from ssl_models.data.loading.loader import Loading
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.training.monitor import HIGHEST_OVERALL_SCORE, Monitor, Records, Scores, Verdict, changes, verdict_on
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.protocols import Protocol
from ssl_models.video.retrieval.scoring import score, score_each_query


class RetrievalMonitor(Monitor):
    """Ranks by the videos' vectors. Of a benchmark's several figures, the first stands as "mAP"."""

    best = HIGHEST_OVERALL_SCORE

    def __init__(self, encoder: VideoEncoder, protocol: Protocol, loading: Loading) -> None:
        self._encoder, self._protocol, self._loading = encoder, protocol, loading
        self._records: Records = {}

    @cached_property
    def _plain(self) -> float:
        scores = score(self._protocol, VideoEmbedder(None, self._loading.device), "cosine", self._loading.broken)
        return scores[_first_map(scores)]

    def score(self) -> Scores:
        embedder = VideoEmbedder(self._encoder, self._loading.device, autocast=self._loading.autocast)
        scores, records = score_each_query(self._protocol, embedder, "cosine", self._loading.broken)
        self._records = {"mAP": records[_first_map(scores)]} if records else {}
        if "queries" not in scores:
            return {**scores, "plain_mAP": self._plain}
        name = _first_map(scores)
        own = {f"mAP{end}": scores[name + end] for end in ("", "_error") if name + end in scores}
        return {**own, **scores, "plain_mAP": self._plain, "overall": scores[name]}

    def records(self) -> Records:
        return self._records

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        """Only the mean loss is logged."""
        return {}

    def show(self, scores: Scores) -> str:
        own = f"{scores['mAP']:.1f}%" if "mAP" in scores else "not finite"
        return (
            f"mAP {own}, against {scores['plain_mAP']:.1f}% for the plain features, on {scores['videos']:,.0f} videos"
        )

    def judge(self, first: Scores, last: Scores) -> Verdict:
        if "mAP" not in last:
            return Verdict("collapsed", "Verdict: collapsed. The vectors are not finite. Lower --learning-rate.")
        verdict = verdict_on(changes(first, last, {"mAP": "mAP"}), "More pairs may help.")
        if verdict.word != "worse" and last["mAP"] <= last["plain_mAP"]:
            rival = "The encoder ranks no better than the plain features, so search without it."
            return Verdict("stalled", f"Verdict: stalled. {rival} More pairs may help.")
        return verdict


class NoScores(Monitor):
    """For a run that has only its training videos, whose scores would say nothing of others."""

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        """Only the mean loss is logged."""
        return {}

    def show(self, scores: Scores) -> str:
        return "no score"

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Asked only where the checkpoint of a resumed run holds scores."""
        return Verdict("stalled", "Verdict: none can be given, as no related videos lie outside training.")


def _first_map(scores: Scores) -> str:
    return next(name for name in scores if name.endswith("mAP"))
