"""What a monitor gives for a run's report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ssl_models.core.page import Html, table

_MOST_CLASSES_SHOWN = 20


class Exhibit(NamedTuple):
    """One section of the report."""

    title: str
    explanation: str
    """Says what is shown, and what to look for."""
    content: Html


class Comparison(NamedTuple):
    """A picture that is drawn before training and after it, and that the report shows in both states."""

    title: str
    explanation: str
    picture: Image.Image


def confusion_exhibit(title: str, names: Sequence[str], counts: np.ndarray, unit: str) -> Exhibit:
    """Return the table of (true, predicted) `counts` of images or pixels. Of many classes, it has the most confused."""
    totals = counts.sum(1)
    shares = counts / np.maximum(totals, 1)[:, None]
    mistakes = totals + counts.sum(0) - 2 * counts.diagonal()
    occurring = np.flatnonzero(totals + counts.sum(0))
    shown = np.sort(occurring[np.argsort(-mistakes[occurring], kind="stable")[:_MOST_CLASSES_SHOWN]]).tolist()

    shown_shares = shares[np.ix_(shown, shown)].tolist()
    rows = [
        [names[true], *(f"{100 * share:.0f}" if share else "" for share in of_class)]
        for true, of_class in zip(shown, shown_shares, strict=True)
    ]
    explanation = f"Each row is a true class, and gives the percentage of its {unit} that are predicted as each class."
    if len(shown) < len(occurring):
        explanation += f" These are the {len(shown)} of {len(occurring):,} classes with the most mistakes."
    return Exhibit(title, explanation, table(["", *(names[index] for index in shown)], rows, shown_shares))
