"""What a run asks of the object that scores its network."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from torch import Tensor

Scores = Mapping[str, float]
"""A score in percent may have its standard error under NAME_error."""


class Verdict(NamedTuple):
    word: Literal["learning", "stalled", "collapsed"]
    sentence: str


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
        """After each epoch and the last step: values to log beside the epoch's mean loss, or None for no such line."""
        return None

    def show(self, scores: Scores) -> str:
        raise NotImplementedError

    def judge(self, first: Scores, last: Scores) -> Verdict:
        raise NotImplementedError
