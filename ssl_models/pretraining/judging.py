"""The verdict on a pretraining run."""

import math
from collections.abc import Mapping

from ssl_models.training.scoring.verdicts import Scores, Verdict, changes, verdict_on

_LOWEST_RANK = 1.5
_LOWEST_SHARE_OF_FIRST_RANK = 0.2
_FEWEST_IMAGES_FOR_A_RANK = 8
_DECISIVE_SCORES = ("knn_top1", "identity_top1")
_IF_STALLED = "Train for longer, or on more images."
_IF_WORSE = (
    "Start again more gently: --optimizer adamw, a lower --backbone-learning-rate, fewer --trained-blocks, or views "
    "that change less, as with a larger crop area."
)


def judge_features(first: Scores, last: Scores, titles: Mapping[str, str]) -> Verdict:
    """Return the verdict from the effective rank, and from the percentages that `titles` names."""
    if "effective_rank" not in last:
        return Verdict("collapsed", "Verdict: collapsed. The features are not finite. Lower --base-learning-rate.")
    if _has_lost_rank(first, last):
        return _verdict_on_low_rank(last)
    # A percentage without an error is taken for a share of the images.
    binomial_errors = {
        f"{name}_error": math.sqrt(abs(last[name] * (100 - last[name])) / last["images"]) for name in titles
    }
    changed = changes(first, {**binomial_errors, **last}, titles)
    return verdict_on(changed, _IF_STALLED, _IF_WORSE, _DECISIVE_SCORES)


def _has_lost_rank(first: Scores, last: Scores) -> bool:
    rank = last["effective_rank"]
    if rank < _LOWEST_RANK and last["images"] >= _FEWEST_IMAGES_FOR_A_RANK:
        return True
    return rank < _LOWEST_SHARE_OF_FIRST_RANK * first.get("effective_rank", 0)


def _verdict_on_low_rank(last: Scores) -> Verdict:
    """Return "collapsed", unless the features differ well once BatchNorm uses a batch's own statistics."""
    if last.get("effective_rank_in_a_batch", 0) >= 2 * _LOWEST_RANK:
        return Verdict(
            "stalled",
            "Verdict: stalled. BatchNorm's running statistics have not settled after so few steps, so the "
            "scores say little. Train for longer.",
        )
    return Verdict(
        "collapsed",
        f"Verdict: collapsed. The images all get nearly the same features (effective rank "
        f"{last['effective_rank']:.1f}). Check that the images differ, or lower --base-learning-rate.",
    )
