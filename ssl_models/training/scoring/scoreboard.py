"""A run's first and latest scores, and what follows from them."""

import math
from collections.abc import Mapping
from typing import Any

from ssl_models.training.scoring.monitor import Monitor
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict, paired_errors

_FEWEST_COLLAPSED_STEPS = 200


class Scoreboard:
    """Holds a run's scores. All processes hold the same ones, and call `measure` together.

    Attributes:
        monitor: Takes and judges the scores.
        scores: Under "first" those of the starting weights, and under "last" the latest. It is empty if there are none.
        first_records: What the first scores are the means of.
    """

    def __init__(self) -> None:
        self.monitor = Monitor()
        self.scores: dict[str, Scores] = {}
        self.first_records: Records = {}
        self._collapsed_since: int | None = None

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint holds, as JSON."""
        return {"scores": self.scores, "collapsed_since": self._collapsed_since}

    def load_state(self, state: Mapping[str, Any], first_records: Records) -> None:
        self.scores = state["scores"]
        self._collapsed_since = state.get("collapsed_since")
        self.first_records = first_records

    def measure(self, step: int) -> Scores:
        """Score the network as it is now. Return nothing where there is no first score to compare with."""
        if step > 0 and not self.scores:
            return {}
        scores = self.monitor.score()
        if step == 0:
            self.first_records = self.monitor.records()
            return scores
        if not scores:  # Its earlier scores came from images that it is trained on.
            self.scores = {}
        return {**scores, **paired_errors(self.first_records, self.monitor.records())}

    def enter(self, step: int, scores: Scores) -> None:
        """Make the scores of an evaluation the latest."""
        self.scores = {"first": self.scores.get("first", scores), "last": scores}
        if step == 0 or self.judge(scores).word != "collapsed":
            self._collapsed_since = None
        elif self._collapsed_since is None:
            self._collapsed_since = step

    def judge(self, scores: Scores) -> Verdict:
        """Return the verdict that the run would have if it ended with these scores."""
        return self.monitor.judge(self.scores["first"], scores)

    def may_replace_the_start(self, scores: Scores) -> bool:
        """Return whether weights with these scores may be delivered in place of the starting ones.

        Weights that are worse or collapsed may not, whatever their merit, unless the start is collapsed too.
        """
        return not self.judge(scores).is_failure or self.judge(self.scores["first"]).is_failure

    def verdict(self) -> Verdict | None:
        """Return the verdict on the latest scores, or None for a run without scores."""
        return self.judge(self.scores["last"]) if self.scores else None

    def has_stayed_collapsed(self, step: int, total_steps: int) -> bool:
        """Return whether every evaluation for a tenth of the run has found a collapse. A shorter one may pass."""
        if self._collapsed_since is None:
            return False
        return step - self._collapsed_since >= max(_FEWEST_COLLAPSED_STEPS, math.ceil(total_steps / 10))
