"""Whether a run is learning, from its first and latest scores."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

Scores = Mapping[str, float]
"""What `Monitor.score` returns. A score in percent has its standard error under NAME_error."""

_PERCENTAGES = {
    "knn_top1": "k-NN accuracy",
    "identity_top1": "identity top-1",
    "dense_match": "dense matching",
    "view_match": "view matching",
}
_STANDARD_ERRORS = 2
_LOWEST_RANK, _LOWEST_SHARE_OF_RANK = 1.5, 0.2


class Verdict(NamedTuple):
    word: Literal["learning", "stalled", "collapsed"]
    sentence: str


def percent(name: str, shares: Tensor) -> dict[str, float]:
    """The mean of values in 0..1 as a score, with its standard error if there are two or more."""
    values = 100 * shares.double()
    error = {f"{name}_error": float(values.std() / len(values) ** 0.5)} if len(values) > 1 else {}
    return {name: float(values.mean()), **error} if len(values) else {}


def show_scores(scores: Scores) -> str:
    shown = [f"{title} {scores[name]:.1f}%" for name, title in _PERCENTAGES.items() if name in scores]
    if "effective_rank" in scores:
        shown.append(f"effective rank {scores['effective_rank']:.1f}")
    shown += [
        f"{name.removesuffix('_loss')} loss {value:.4g}" for name, value in scores.items() if name.endswith("_loss")
    ]
    return ", ".join([*shown, f"on {scores['images']:,.0f} images"])


def judge(first: Scores, last: Scores) -> Verdict:
    if "effective_rank" not in last:
        return Verdict("collapsed", "Verdict: collapsed. The features are not finite. Lower --base-learning-rate.")
    rank = last["effective_rank"]
    if (rank < _LOWEST_RANK and last["images"] >= 8) or rank < _LOWEST_SHARE_OF_RANK * first.get("effective_rank", 0):
        return Verdict(
            "collapsed",
            f"Verdict: collapsed. The images all get nearly the same features (effective rank {rank:.1f}). "
            "Check that the images differ, or lower --base-learning-rate.",
        )
    gains: list[str] = []
    losses: list[str] = []
    for name, title in _PERCENTAGES.items():
        if f"{name}_error" in first and f"{name}_error" in last:
            change = last[name] - first[name]
            if abs(change) > _STANDARD_ERRORS * math.hypot(first[f"{name}_error"], last[f"{name}_error"]):
                (gains if change > 0 else losses).append(
                    f"{title} {'rose' if change > 0 else 'fell'} by {abs(change):.1f} points"
                )
    if gains and not losses:
        return Verdict("learning", f"Verdict: learning. Since the start, {' and '.join(gains)}.")
    found = " and ".join(gains + losses) or "no score has moved by more than its sampling error"
    return Verdict("stalled", f"Verdict: stalled. Since the start, {found}. Train for longer, or on more images.")


class Reading(NamedTuple):
    """How a run words and judges its scores."""

    show: Callable[[Scores], str]
    judge: Callable[[Scores, Scores], Verdict]


OF_FEATURES = Reading(show_scores, judge)
