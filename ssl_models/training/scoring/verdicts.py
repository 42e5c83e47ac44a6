"""From a run's first and last scores to its verdict."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypedDict

from ssl_models.training.command.running import FAILED_VERDICTS

_STANDARD_ERRORS = 2
_ROUNDING = 1e-9
_IF_WORSE = "Start again with a much lower --learning-rate."
_NO_CHANGE = "no score has changed by more than twice the standard error of its change"

Scores = Mapping[str, float]
"""Scores by name. One may have its standard error under NAME_error, and that of its change under NAME_paired_error."""


class Record(TypedDict):
    """What a score is the mean of, as JSON holds it."""

    samples: list[int]
    """Says what was scored, such as the indices of the readable images."""

    values: list[float]
    """In the score's own unit, and for the same `samples` in the same order."""


Records = Mapping[str, Record]
"""Records by the name of their score."""


class Verdict(NamedTuple):
    """How a run went, as one word and as a sentence for the user."""

    word: Literal["learning", "stalled", "worse", "collapsed"]
    sentence: str

    @property
    def is_failure(self) -> bool:
        return self.word in FAILED_VERDICTS


class Change(NamedTuple):
    """A score that has changed by more than chance explains."""

    is_gain: bool
    text: str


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


def changes(first: Scores, last: Scores, titles: Mapping[str, str], lower: Iterable[str] = ()) -> dict[str, Change]:
    """Return the scores that have changed by more than twice the standard error of the change.

    Args:
        first: The scores of the starting weights.
        last: Those of the trained ones.
        titles: The scores to look at, each with its name in a sentence. Those without an error are passed over.
        lower: The scores for which a fall is a gain.
    """
    changed = {}
    for name, title in titles.items():
        if name not in first or name not in last or f"{name}_error" not in last:
            continue
        difference = last[name] - first[name]
        if abs(difference) > _STANDARD_ERRORS * _error_of_change(first, last, name) + _ROUNDING:
            has_risen = difference > 0
            is_gain = not has_risen if name in lower else has_risen
            verb = "rose" if has_risen else "fell"
            changed[name] = Change(is_gain, f"{title} {verb} from {first[name]:.3g} to {last[name]:.3g}")
    return changed


def verdict_on(
    changed: Mapping[str, Change], if_stalled: str, if_worse: str = _IF_WORSE, decisive: Iterable[str] = ()
) -> Verdict:
    """Return "learning" for gains alone, "worse" for losses alone, and otherwise "stalled".

    Args:
        changed: What `changes` returned.
        if_stalled: The advice for that verdict.
        if_worse: The advice for that one.
        decisive: The scores in which a loss outweighs any gain.
    """
    has_gain = any(change.is_gain for change in changed.values())
    losses = {name for name, change in changed.items() if not change.is_gain}
    what_changed = " and ".join(change.text for change in changed.values()) or _NO_CHANGE
    reason = f"Since the start, {what_changed}."
    if has_gain and not losses:
        return Verdict("learning", f"Verdict: learning. {reason}")
    if (losses and not has_gain) or losses.intersection(decisive):
        return Verdict("worse", f"Verdict: worse. {reason} {if_worse}")
    return Verdict("stalled", f"Verdict: stalled. {reason} {if_stalled}")


def _error_of_change(first: Scores, last: Scores, name: str) -> float:
    """Return the paired error. Without one the two scores count as independent, which overstates it."""
    if f"{name}_paired_error" in last:
        return last[f"{name}_paired_error"]
    last_error = last[f"{name}_error"]
    return math.hypot(first.get(f"{name}_error", last_error), last_error)
