"""What a run asks of the object that scores its network."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from ssl_models.training.scoring.exhibits import Comparison, Exhibit
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict


class Best(NamedTuple):
    """The score by which a run chooses the weights in best/."""

    name: Literal["val_loss", "overall"]
    """Its name among the scores, and in the stored `ModelMetadata`."""

    sign: int
    """1 where higher is better, and -1 where lower is."""

    title: str
    """What the best value is called in a sentence."""


LOWEST_VALIDATION_LOSS = Best("val_loss", -1, "lowest validation loss")
HIGHEST_OVERALL_SCORE = Best("overall", 1, "highest overall score")


class Monitor:
    """Scores a network for a `Run`. This one gives no scores; a subclass that does must also `show` and `judge` them.

    All processes call `score`, `pictures` and `end_epoch`. Only the main one calls `exhibits` and `comparisons`.
    """

    best: Best | None = None
    """The score that chooses the weights in best/, or None for a run without that folder."""

    scores_each_epoch = False
    """Whether `score` is free after `end_epoch`, so that the weights of every epoch can compete by their `merit`."""

    def score(self) -> Scores:
        """Return the scores. It is called before the first step, at each evaluation interval, and after the last."""
        return {}

    def records(self) -> Records:
        """Return what the last `score` averaged. A score with a record is compared with its first value in pairs."""
        return {}

    def merit(self, scores: Scores) -> float:
        """Return the figure, higher for better weights, by which a worse or collapsed run chooses what it delivers."""
        if self.best is None or not math.isfinite(scores.get(self.best.name, math.nan)):
            return -math.inf
        return self.best.sign * scores[self.best.name]

    def pictures(self) -> Mapping[str, Tensor]:
        """Return pictures for TensorBoard by name, each (3, H, W) in 0..1. It is called after each `score`."""
        return {}

    def exhibits(self) -> Iterable[Exhibit]:
        """Return sections for the run's report. It is called once the last scores are known."""
        return ()

    def comparisons(self) -> Iterable[Comparison]:
        """Return pictures that the report shows before and after training. It is called after those two `score`s."""
        return ()

    def end_epoch(self, epochs: int, is_last: bool) -> Scores | None:
        """Return values to log beside an epoch's mean loss, or None for no such line.

        It is called after each epoch and after the last step. With a `best`, it is also called with 0 before the first.
        """
        return None

    def show(self, scores: Scores) -> str:
        """Return the scores as a part of a sentence."""
        raise NotImplementedError

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Return the verdict on a run that went from the `first` scores to the `last`."""
        raise NotImplementedError


class ConcludingMonitor(Monitor):
    """A monitor that has the last word on the weights that a run delivers."""

    scores_each_epoch = True

    delivers_best = True
    """Whether the weights of the highest `merit` are delivered. Otherwise the last are, unless they have failed."""

    def conclude(self, step: int) -> Scores:
        """Put the last touches to the model, which has the chosen weights of `step`, and return the run's last scores.

        All processes call it, after the last checkpoint. So it may change the weights.
        """
        raise NotImplementedError
