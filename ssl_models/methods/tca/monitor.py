"""The evaluations made during TCA's training, and the verdict that they lead to."""

from functools import cached_property

from ssl_models.data.loading.loader import Loading
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.methods.tca.pairs.training_data import PairData
from ssl_models.training.scoring.monitor import HIGHEST_OVERALL_SCORE, Monitor
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict, changes, verdict_on
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.protocols import Protocol
from ssl_models.video.retrieval.scoring import score, score_each_query


def build_monitor(encoder: VideoEncoder, data: PairData, loading: Loading) -> Monitor:
    """Return the monitor for `Run.steps`, given `run.loading`.

    It scores the encoder's mAP on `data.evaluation`, beside that of the plain features. Where no related videos lie
    outside training, it gives no score.
    """
    if data.evaluation is None:
        return NoScores()
    return RetrievalMonitor(encoder, data.evaluation, loading)


class RetrievalMonitor(Monitor):
    """Ranks by the videos' vectors. Of a benchmark's several figures, the first stands as "mAP"."""

    best = HIGHEST_OVERALL_SCORE

    def __init__(self, encoder: VideoEncoder, protocol: Protocol, loading: Loading) -> None:
        self._encoder = encoder
        self._protocol = protocol
        self._loading = loading
        self._records: Records = {}

    def score(self) -> Scores:
        embedder = VideoEmbedder(self._encoder, self._loading.device, autocast=self._loading.autocast)
        scores, records = score_each_query(self._protocol, embedder, "cosine", self._loading.broken)
        self._records = {"mAP": records[_headline_name(scores)]} if records else {}
        if "queries" not in scores:  # The vectors are not finite.
            return {**scores, "plain_mAP": self._plain_map}
        name = _headline_name(scores)
        headline = {"mAP": scores[name]}
        if f"{name}_error" in scores:
            headline["mAP_error"] = scores[f"{name}_error"]
        return {**headline, **scores, "plain_mAP": self._plain_map, "overall": scores[name]}

    def records(self) -> Records:
        return self._records

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        """Return no scores, so that only the epoch's mean loss is logged."""
        return {}

    def show(self, scores: Scores) -> str:
        trained = f"{scores['mAP']:.1f}%" if "mAP" in scores else "not finite"
        plain = f"{scores['plain_mAP']:.1f}%"
        return f"mAP {trained}, against {plain} for the plain features, on {scores['videos']:,.0f} videos"

    def judge(self, first: Scores, last: Scores) -> Verdict:
        if "mAP" not in last:
            return Verdict("collapsed", "Verdict: collapsed. The vectors are not finite. Lower --learning-rate.")
        verdict = verdict_on(changes(first, last, {"mAP": "mAP"}), "More pairs may help.")
        if verdict.word != "worse" and last["mAP"] <= last["plain_mAP"]:
            reason = "The encoder ranks no better than the plain features, so search without it."
            return Verdict("stalled", f"Verdict: stalled. {reason} More pairs may help.")
        return verdict

    @cached_property
    def _plain_map(self) -> float:
        """The mAP without any encoder, which training must beat."""
        scores = score(self._protocol, VideoEmbedder(None, self._loading.device), "cosine", self._loading.broken)
        return scores[_headline_name(scores)]


class NoScores(Monitor):
    """The monitor of a run that has only its training videos, whose scores would say nothing of others."""

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        """Return no scores, so that only the epoch's mean loss is logged."""
        return {}

    def show(self, scores: Scores) -> str:
        return "no score"

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Decline to judge. This is asked only where the checkpoint of a resumed run holds scores."""
        return Verdict("stalled", "Verdict: none can be given, as no related videos lie outside training.")


def _headline_name(scores: Scores) -> str:
    """Return the name of the first mAP among `scores`."""
    return next(name for name in scores if name.endswith("mAP"))
