"""Scoring the network during a run, and keeping the weights that score best."""

import logging
from typing import NamedTuple

from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.plan import Plan
from ssl_models.training.reporting.reporter import Reporter
from ssl_models.training.saving.run_storage import RunStorage
from ssl_models.training.scoring.monitor import ConcludingMonitor
from ssl_models.training.scoring.outcome import starts_trained
from ssl_models.training.scoring.scoreboard import Scoreboard
from ssl_models.training.scoring.verdicts import Scores

log = logging.getLogger(__name__)


class EpochScores(NamedTuple):
    """What was measured at the end of an epoch."""

    validation: Scores | None
    """The monitor's values for the log, or None for no such line."""

    scores: Scores
    """The full scores, if they were needed or cost nothing. Otherwise it is empty."""


class Scorer:
    """Asks the monitor for scores, logs them, and lets the weights compete for `best/` and for the fallback.

    All processes call every method.
    """

    def __init__(
        self, scoreboard: Scoreboard, storage: RunStorage, reporter: Reporter, config: TrainingConfig, plan: Plan
    ) -> None:
        self._scoreboard = scoreboard
        self._storage = storage
        self._reporter = reporter
        self._starts_trained = starts_trained(config)
        self._plan = plan

    def evaluate(self, step: int) -> None:
        """Score the network as it is after `step` steps, and make those scores the run's latest."""
        monitor = self._scoreboard.monitor
        scores = self._scoreboard.measure(step)
        if not scores:
            return
        pictures = monitor.pictures()
        self._scoreboard.enter(step, scores)
        log.info(f"Evaluation at step {step:,}: {monitor.show(scores)}.")
        self._reporter.write_evaluation(step, scores, pictures)

        self._offer_best(step, scores)
        # Where each epoch's weights compete, no others do, so that --eval-every-steps cannot change the choice.
        if step == 0 or not monitor.scores_each_epoch:
            self._offer_fallback(step, scores)
        if step > 0:
            self._storage.write_best(step)
        elif monitor.best:
            # The starting weights compete too, also where only the validation has the deciding score.
            self._offer_best(step, monitor.end_epoch(0, False) or {})

        verdict = self._scoreboard.judge(scores)
        if verdict.word == "collapsed" and 0 < step < self._plan.total_steps:
            log.warning(f"{verdict.sentence} The run ends if this lasts for a tenth of it.")

    def score_epoch(self, step: int) -> EpochScores:
        """Validate the network after the last step of an epoch. Nothing is changed or stored."""
        monitor = self._scoreboard.monitor
        epochs = step // self._plan.steps_per_epoch
        validation = monitor.end_epoch(epochs, step == self._plan.total_steps)

        # A loss can fall while trained features are ruined, so the best must not score worse than the start.
        competes_for_best = monitor.best is not None and monitor.best.name in (validation or {})
        needs_scores = monitor.scores_each_epoch or (self._starts_trained and competes_for_best)
        return EpochScores(validation, self._scoreboard.measure(step) if needs_scores else {})

    def keep_if_best(self, step: int, epoch: EpochScores) -> None:
        """Let the weights compete by what `score_epoch` measured."""
        has_failed = False
        if epoch.scores:
            self._offer_fallback(step, epoch.scores)
            has_failed = self._scoreboard.judge(epoch.scores).is_failure
        if epoch.validation and not has_failed:
            self._offer_best(step, epoch.validation)

    def conclude(self, last_step: int) -> int:
        """Let a `ConcludingMonitor` choose, finish and score the weights in the model. Return the step of those."""
        monitor = self._scoreboard.monitor
        if not isinstance(monitor, ConcludingMonitor):
            return last_step
        verdict = self._scoreboard.verdict()
        takes_best = monitor.delivers_best or (verdict is not None and verdict.is_failure)
        step = self._storage.load_best_scored(last_step) if takes_best else last_step
        scores = monitor.conclude(step)
        first = self._scoreboard.scores.get("first", {})
        self._scoreboard.scores = {"first": first, "last": scores} if scores else {}
        return step

    def _offer_best(self, step: int, scores: Scores) -> None:
        criterion = self._scoreboard.monitor.best
        if criterion is not None and criterion.name in scores:
            self._storage.offer_best(step, criterion, scores[criterion.name])

    def _offer_fallback(self, step: int, scores: Scores) -> None:
        if self._scoreboard.may_replace_the_start(scores):
            first_and_last = {"first": self._scoreboard.scores["first"], "last": scores}
            self._storage.offer_fallback(step, first_and_last, self._scoreboard.monitor.merit)
