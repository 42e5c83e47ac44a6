"""What a run asks of the object that scores its network."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypedDict

from torch import Tensor

from ssl_models.training.command import FAILED_VERDICTS

Scores = Mapping[str, float]
"""A score may have its standard error under NAME_error, and that of its change under NAME_paired_error."""


class Record(TypedDict):
    """What a score is the mean of, as JSON holds it."""

    samples: list[int]
    """Says what was scored, such as the indices of the readable images."""
    values: list[float]
    """In the score's own unit, and for the same `samples` in the same order."""


Records = Mapping[str, Record]
"""By the name of the score."""


class Verdict(NamedTuple):
    word: Literal["learning", "stalled", "worse", "collapsed"]
    sentence: str

    @property
    def is_failure(self) -> bool:
        return self.word in FAILED_VERDICTS


_STANDARD_ERRORS = 2
_ROUNDING = 1e-9
_IF_WORSE = "Start again with a much lower --learning-rate."
_NO_CHANGE = "no score has changed by more than twice the standard error of its change"


def paired_errors(first: Records, last: Records) -> dict[str, float]:
    """Return NAME_paired_error for the scores that were taken on the same samples both times.

    It is the standard error of the mean difference, were each difference as likely to be a gain as a loss. For hits and
    misses that is McNemar's test: an image that is right both times, or wrong both times, adds no uncertainty.
    """
    errors = {}
    for name, record in last.items():
        if name in first and first[name]["samples"] == record["samples"] and record["values"]:
            distance = math.dist(first[name]["values"], record["values"])
            errors[f"{name}_paired_error"] = distance / len(record["values"])
    return errors


class Change(NamedTuple):
    """A score that has changed by more than chance explains."""

    is_gain: bool
    text: str


def changes(first: Scores, last: Scores, titles: Mapping[str, str], lower: Iterable[str] = ()) -> dict[str, Change]:
    """Of the scores in `titles` that have an error. For those in `lower`, a fall is a gain."""
    found = {}
    for name, title in titles.items():
        if name not in first or name not in last or f"{name}_error" not in last:
            continue
        change = last[name] - first[name]
        if abs(change) > _STANDARD_ERRORS * _error_of_change(first, last, name) + _ROUNDING:
            text = f"{title} {'rose' if change > 0 else 'fell'} from {first[name]:.3g} to {last[name]:.3g}"
            found[name] = Change((change > 0) != (name in lower), text)
    return found


def _error_of_change(first: Scores, last: Scores, name: str) -> float:
    """Without a paired error the two scores count as independent, which overstates it."""
    if f"{name}_paired_error" in last:
        return last[f"{name}_paired_error"]
    error = last[f"{name}_error"]
    return math.hypot(first.get(f"{name}_error", error), error)


def verdict_on(
    found: Mapping[str, Change], if_stalled: str, if_worse: str = _IF_WORSE, decisive: Iterable[str] = ()
) -> Verdict:
    """A loss in a `decisive` score outweighs any gain."""
    gains = [change.is_gain for change in found.values()]
    since = f"Since the start, {' and '.join(x.text for x in found.values()) or _NO_CHANGE}."
    if gains and all(gains):
        return Verdict("learning", f"Verdict: learning. {since}")
    if gains and (not any(gains) or any(not found[name].is_gain for name in decisive if name in found)):
        return Verdict("worse", f"Verdict: worse. {since} {if_worse}")
    return Verdict("stalled", f"Verdict: stalled. {since} {if_stalled}")


class Best(NamedTuple):
    """The score by which a run chooses the weights in best/."""

    name: Literal["val_loss", "overall"]
    """In the scores, and in the stored `ModelMetadata`."""
    sign: int
    """1 where higher is better, and -1 where lower is."""
    title: str


LOWEST_VALIDATION_LOSS = Best("val_loss", -1, "lowest validation loss")
HIGHEST_OVERALL_SCORE = Best("overall", 1, "highest overall score")


class Monitor:
    """All processes call `score`, `pictures` and `end_epoch`. One that gives scores also shows and judges them."""

    best: Best | None = None
    scores_each_epoch = False
    """Whether `score` is free after `end_epoch`, so that the weights of every epoch can compete by their `merit`."""

    def score(self) -> Scores:
        """Before the first step, at each evaluation interval, and after the last step."""
        return {}

    def records(self) -> Records:
        """What the last `score` averaged. A score that has a record is compared with its first value in pairs."""
        return {}

    def merit(self, scores: Scores) -> float:
        """The figure, higher for better weights, that chooses what a run delivers if it ends worse or collapsed."""
        if self.best is None or not math.isfinite(scores.get(self.best.name, math.nan)):
            return -math.inf
        return self.best.sign * scores[self.best.name]

    def pictures(self) -> Mapping[str, Tensor]:
        """With each `score`: (3, H, W) in 0..1."""
        return {}

    def end_epoch(self, epochs: int, is_last: bool) -> Scores | None:
        """After each epoch and the last step: values to log beside the epoch's mean loss, or None for no such line.

        With a `best`, it is also called with 0 before the first step.
        """
        return None

    def show(self, scores: Scores) -> str:
        raise NotImplementedError

    def judge(self, first: Scores, last: Scores) -> Verdict:
        raise NotImplementedError
