"""Validates a classifier after each epoch, chooses the weights that it delivers, and judges those."""

import logging
import math
from collections.abc import Iterable

from ssl_models.core.randomness import Purpose, permutation
from ssl_models.evaluation.report import percent, percent_record
from ssl_models.methods.classifier.build import ClassifierSetup
from ssl_models.methods.classifier.finishing import Finisher
from ssl_models.methods.classifier.model import LearningClassifier
from ssl_models.nn.classifier import decide
from ssl_models.training.run import Run
from ssl_models.training.scoring.exhibits import Exhibit
from ssl_models.training.scoring.monitor import ConcludingMonitor
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict, changes, verdict_on

log = logging.getLogger(__name__)

_STANDARD_ERRORS = 2
_IF_STALLED = "More labels, or other --weights, may help."
_IF_WORSE = "Start again with lower learning rates, or with a larger --crop-area."


class ClassifierMonitor(ConcludingMonitor):
    """Scores the images for validation or, where there are none, only watches those for the final scores.

    The scores during the run begin with "val_". Those of the delivered classifier have "top1".
    """

    def __init__(self, model: LearningClassifier, setup: ClassifierSetup, run: Run) -> None:
        parts = setup.data.parts
        watched = parts.validation or parts.test
        self.delivers_best = parts.validation is not None
        self._watched = None
        if watched is not None:
            order = permutation(len(watched.images), Purpose.SUBSET)
            self._watched = watched.take(order[: setup.config.head.eval_samples])
        self._fits_first_head = setup.config.fits_first_head
        self._run = run
        self._finisher = Finisher(model, setup, run.folder, run.loading)
        self._measured_step: int | None = None
        self._latest: Scores = {}
        self._records: Records = {}

    def fit_first_head(self) -> None:
        """Fit the head to the frozen features, unless those are random or the protocol starts from a random head."""
        if self._fits_first_head:
            self._finisher.fit_first_head()

    def score(self) -> Scores:
        """Return the accuracy and the calibrated loss. Logits that are not finite get neither."""
        if self._watched is None or self._measured_step == self._run.step:
            return self._latest
        self._measured_step = self._run.step
        indices, held_out = self._finisher.held_out_logits(self._watched)
        self._latest = {"images": len(indices), "share_of_run": self._run.step / max(self._run.plan.total_steps, 1)}
        self._records = {}
        if held_out.logits.isfinite().all():
            is_right = (decide(held_out.logits, held_out.is_multi_label)[0] == held_out.targets).all(1)
            losses = held_out.calibrated_losses()
            self._latest = {**self._latest, **percent("val_top1", is_right), "val_loss": float(losses.mean())}
            self._records = {
                "val_top1": percent_record(indices, is_right),
                "val_loss": {"samples": indices.tolist(), "values": losses.tolist()},
            }
        return self._latest

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        return {name: value for name, value in self.score().items() if name in ("val_top1", "val_loss")}

    def exhibits(self) -> Iterable[Exhibit]:
        return self._finisher.exhibits()

    def records(self) -> Records:
        return self._records

    def merit(self, scores: Scores) -> float:
        """Return the negative loss, and for later epochs the benefit of the doubt.

        A few images tell two good classifiers apart only roughly, and the end of a schedule is usually its best. So the
        last epoch gains the standard error of its difference from the start, and an earlier one its share of that.
        """
        doubt = scores.get("val_loss_paired_error", 0) * scores.get("share_of_run", 0)
        return doubt - scores.get("val_loss", math.inf)

    def conclude(self, step: int) -> Scores:
        plan = self._run.plan
        if step > 0 and self.delivers_best:
            log.info(
                f"The weights of epoch {math.ceil(step / plan.steps_per_epoch):,} validate best, and are delivered."
            )
        elif step == 0 and plan.total_steps:
            log.info("No epoch validates better than the first weights, so those are delivered.")
        has_chosen_by_test = not self.delivers_best and step != self._run.step
        return self._finisher.finish(step, has_chosen_by_test)

    def show(self, scores: Scores) -> str:
        if "top1" in scores:
            return _show_final(scores)
        if "val_top1" not in scores:
            return "logits that are not finite"
        accuracy = f"validation accuracy {scores['val_top1']:.1f}%"
        return f"{accuracy} and loss {scores['val_loss']:.3f}, on {scores['images']:,.0f} images"

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Compare the delivered classifier with always guessing the commonest class, and an epoch with the start."""
        if "top1" in last:
            return _judge_final(last)
        if "val_top1" not in last:
            return Verdict("collapsed", "Verdict: collapsed. The logits are not finite. Lower the learning rates.")
        return verdict_on(changes(first, last, {"val_top1": "validation accuracy"}), _IF_STALLED, _IF_WORSE)


def _show_final(scores: Scores) -> str:
    if scores["is_cross_validated"]:
        which = "training images, each held out from the head in turn"
    else:
        which = "images" if scores["is_optimistic"] else "images that had no say in the classifier"
    if scores["is_optimistic"]:
        which += (
            ". These had a say in the classifier, so the scores are optimistic; other --eval-data would give true ones"
        )
    mean_precision = f"mAP {scores['mAP']:.1f}%, " if "mAP" in scores else ""
    return (
        f"accuracy {scores['top1']:.1f}% ± {scores['top1_error']:.1f}, mean per-class accuracy "
        f"{scores['mean_class_accuracy']:.1f}%, {mean_precision}calibration error {scores['calibration_error']:.1f}%, "
        f"on {scores['images']:,.0f} {which}"
    )


def _judge_final(scores: Scores) -> Verdict:
    baseline = f"always guessing the commonest class, which gives {scores['commonest_top1']:.1f}%"
    if scores["top1"] - scores["commonest_top1"] > _STANDARD_ERRORS * scores["top1_error"]:
        return Verdict("learning", f"Verdict: learning. The classifier beats {baseline}.")
    return Verdict("stalled", f"Verdict: stalled. The classifier does not clearly beat {baseline}. {_IF_STALLED}")
