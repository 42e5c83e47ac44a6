"""The plot of accuracy against the number of labels."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from ssl_models.core.console import printable
from ssl_models.core.records import PLOT_MARK


def plot_label_curves(names: Sequence[str], curves: Sequence[Sequence[Mapping[str, float]]]) -> bytes:
    """Return a PNG file with a line for each network. A point has "labels", "top1" and "top1_error"."""
    figure = Figure(figsize=(6.4, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    counts = [point["labels"] for point in curves[0]]
    lines = []
    for curve in curves:
        accuracies = [point["top1"] for point in curve]
        errors = [point["top1_error"] for point in curve]
        lines.append(axes.errorbar(counts, accuracies, errors, marker="o", capsize=3))
    axes.set_xscale("log")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    axes.set_xlabel("labels per class")
    axes.set_ylabel("accuracy, %, with its standard error")
    axes.grid(alpha=0.3)
    # A dollar sign in a name would begin a formula.
    axes.legend(lines, [printable(name).replace("$", r"\$") for name in names])

    content = io.BytesIO()
    figure.savefig(content, format="png", metadata={"Software": PLOT_MARK})
    return content.getvalue()
