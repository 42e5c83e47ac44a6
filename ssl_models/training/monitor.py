"""What a run asks of the object that scores its network."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

Scores = Mapping[str, float]
"""A score may have its standard error under NAME_error."""


class Verdict(NamedTuple):
    word: Literal["learning", "stalled", "worse", "collapsed"]
    sentence: str


_STANDARD_ERRORS = 2
_IF_WORSE = "Use best/, or start again with a much lower --learning-rate."
_NO_CHANGE = "no score has moved by more than its sampling error"


class Change(NamedTuple):
    """A score that has moved by more than its sampling error."""

    is_gain: bool
    text: str


def changes(first: Scores, last: Scores, titles: Mapping[str, str], lower: Iterable[str] = ()) -> dict[str, Change]:
    """Of the scores in `titles` that have an error. For those in `lower`, a fall is a gain."""
    found = {}
    for name, title in titles.items():
        if name in first and name in last and (error := last.get(f"{name}_error")) is not None:
            change = last[name] - first[name]
            if abs(change) > _STANDARD_ERRORS * math.hypot(first.get(f"{name}_error", error), error):
                text = f"{title} {'rose' if change > 0 else 'fell'} from {first[name]:.3g} to {last[name]:.3g}"
                found[name] = Change((change > 0) != (name in lower), text)
    return found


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
    """In the scores, and in the stored `Description`."""
    sign: int
    """1 where higher is better, and -1 where lower is."""
    title: str


LOWEST_VALIDATION_LOSS = Best("val_loss", -1, "lowest validation loss")
HIGHEST_OVERALL_SCORE = Best("overall", 1, "highest overall score")


class Monitor:
    """All processes call `score`, `pictures` and `end_epoch`. One that gives scores also shows and judges them."""

    best: Best | None = None

    def score(self) -> Scores:
        """Before the first step, at each evaluation interval, and after the last step."""
        return {}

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
