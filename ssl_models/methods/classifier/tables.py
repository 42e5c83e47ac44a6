"""The tables in a classifier's folder: its scores by class, its confusions, and the labels that it doubts."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from ssl_models.core.storage import write_atomically
from ssl_models.data.formats.spreadsheets import as_csv
from ssl_models.evaluation.report import print_table
from ssl_models.methods.classifier.loss import HeldOutLogits, cross_entropies
from ssl_models.methods.classifier.scores import Outcomes
from ssl_models.nn.classifier import decide
from ssl_models.weights.classifiers import Classes

log = logging.getLogger(__name__)

CLASS_SCORES_FILE = "class_scores.csv"
CONFUSION_FILE = "confusion.csv"
DOUBTS_FILE = "doubtful_labels.csv"

_MOST_CLASSES_SHOWN = 12
_MOST_DOUBTS = 1000


def write_class_tables(folder: Path, outcomes: Outcomes, classes: Classes) -> None:
    """Write each class's precision and recall, and the confusion matrix. Print the classes with the lowest recall."""
    precisions, recalls = outcomes.precisions_and_recalls()
    counts = outcomes.targets.sum(0).tolist()
    header = ["class", "images", "precision", "recall"]
    rows = [
        [name, str(count), _percent(precision), _percent(recall)]
        for name, count, precision, recall in zip(
            classes.names, counts, precisions.tolist(), recalls.tolist(), strict=True
        )
    ]
    write_atomically(folder / CLASS_SCORES_FILE, as_csv([header, *rows]))
    lowest_first = recalls.nan_to_num(math.inf).argsort(stable=True)[:_MOST_CLASSES_SHOWN]
    print_table(header, [rows[index] for index in lowest_first.tolist()])

    sentence = f"The scores of all {len(rows):,} classes are in {folder / CLASS_SCORES_FILE}"
    if not classes.is_multi_label:
        matrix = ([name, *row.tolist()] for name, row in zip(classes.names, outcomes.confusion(), strict=True))
        write_atomically(folder / CONFUSION_FILE, as_csv([["true \\ predicted", *classes.names], *matrix]))
        sentence += f", and their confusion matrix is in {CONFUSION_FILE}"
    log.info(f"{sentence}.")


def write_doubts(folder: Path, names: Sequence[str], held_out: HeldOutLogits, classes: Classes) -> None:
    """List the images for which a head that had not learned from them predicts other classes, the surest first."""
    logits = held_out.calibrated()
    predicted, confidences = decide(logits, classes.is_multi_label)
    label_probabilities = (-cross_entropies(logits, held_out.targets, classes.is_multi_label)).exp()
    doubted = (predicted != held_out.targets).any(1).nonzero()[:, 0]
    doubted = doubted[label_probabilities[doubted].argsort(stable=True)][:_MOST_DOUBTS]

    header = ["file", "label", "label_probability", "predicted", "confidence"]
    rows = [
        [
            names[row],
            classes.joined(held_out.targets[row]),
            f"{label_probabilities[row]:.4f}",
            classes.joined(predicted[row]),
            f"{confidences[row]:.4f}",
        ]
        for row in doubted.tolist()
    ]
    write_atomically(folder / DOUBTS_FILE, as_csv([header, *rows]))


def _percent(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.1f}"
