"""The curves of a run's logged values, as small plots."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ssl_models.core.page import Html, drawing
from ssl_models.training.reporting.metrics_log import EVALUATION_PREFIX

_MOST_PLOTS = 6
_MOST_POINTS = 500
_FEWEST_POINTS = 3
"""With only a first and a last value, the table of scores says as much."""
_TITLES = {"loss": "Training loss", "val_loss": "Validation loss", "val_top1": "Validation accuracy, %"}
_INCHES = (4.2, 2.3)


def curves(lines: Sequence[Mapping[str, Any]]) -> Iterator[Html]:
    """Yield a plot of the loss, and of each score that has a standard error, from the lines of `metrics.jsonl`."""
    names = dict.fromkeys(name for line in lines for name in line)
    scores = [name for name in names if name.startswith(EVALUATION_PREFIX) and f"{name}_error" in names]
    titles = _TITLES | {name: name.removeprefix(EVALUATION_PREFIX) for name in scores}
    plots = 0
    for name, title in titles.items():
        points = np.array([(line["step"], line[name]) for line in lines if name in line])
        if len(points) >= _FEWEST_POINTS and title not in _TITLES and plots < _MOST_PLOTS:
            plots += 1
            yield drawing(_plot(points), title)


def _plot(points: np.ndarray) -> bytes:
    """Return an SVG file with a line through (N, 2) steps and values. Many are first averaged in groups."""
    from matplotlib.figure import Figure  # Only a run's end needs it.

    if len(points) > _MOST_POINTS:
        points = np.array([group.mean(0) for group in np.array_split(points, _MOST_POINTS)])
    figure = Figure(figsize=_INCHES)
    axes = figure.add_axes((0.16, 0.2, 0.8, 0.75))
    axes.plot(*points.T)
    axes.set_xlabel("step")
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    return file.getvalue()
