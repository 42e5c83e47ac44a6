"""From the labels in a source's cells to a classifier's classes and targets. A cell may name several classes."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.data.images import UNLABELLED, Images, class_name
from ssl_models.data.stores import Rows
from ssl_models.methods.classifier.config import NO_SEPARATOR
from ssl_models.weights.classifiers import SEPARATOR, Classes

MAX_CLASSES = 10_000

_SURE_SEPARATORS = (SEPARATOR, "|")
_SEPARATORS_THAT_NAMES_HOLD = {",": "commas", " ": "spaces"}


@dataclass(frozen=True)
class Targets:
    """The classes that each of some images has."""

    images: Images

    of_label: Tensor
    """(L, K) booleans: which classes each of the images' L distinct labels names."""

    def __getitem__(self, indices: Sequence[int] | Rows | Tensor) -> Tensor:
        """Return the (N, K) booleans of the images at these indices."""
        return self.of_label[self.images.labels[np.asarray(indices)]]

    def label_counts(self) -> Tensor:
        """Return how many images have each of the L labels."""
        return torch.from_numpy(np.bincount(self.images.labels, minlength=len(self.of_label)))

    def class_counts(self) -> Tensor:
        """Return how many images have each of the K classes."""
        labels, classes = self.of_label.nonzero().T
        return torch.zeros(self.of_label.shape[1], dtype=torch.int64).index_add(0, classes, self.label_counts()[labels])

    def by_rarest_class(self) -> Images:
        """Return the images, each labelled with the rarest of its classes, so that a split can spread those evenly."""
        counts = self.class_counts().numpy()
        present = [np.flatnonzero(row) for row in self.of_label.numpy()]
        rarest = np.array([classes[counts[classes].argmin()] if len(classes) else len(counts) for classes in present])
        names = [str(number) for number in range(len(counts) + 1)]
        return replace(self.images, labels=rarest[self.images.labels], classes=names)


@dataclass(frozen=True)
class Part(Targets):
    """The images to train on, those for validation, or those for the final scores."""

    groups: Rows
    """For each image a number, which is the same for those that belong together."""

    def take(self, indices: Rows) -> "Part":
        """Return the images at these indices."""
        return replace(self, images=self.images.take(indices), groups=self.groups[indices])


def choose_separator(labels: Sequence[str], given: str | None) -> str | None:
    """Return what stands between an image's classes in these distinct labels, or None if each is one class."""
    if given is not None:
        return None if given == NO_SEPARATOR else given
    if any(_as_list(label) is not None for label in labels):
        return SEPARATOR
    for separator in _SURE_SEPARATORS:
        if any(separator in label for label in labels):
            return separator
    for separator, title in _SEPARATORS_THAT_NAMES_HOLD.items():
        joined = [label for label in labels if separator in label]
        # Names such as "sea lion" have more words than there are labels. Sets of classes have fewer.
        parts = {part for label in labels for part in classes_in(label, separator)}
        if joined and len(parts) <= len(labels) - (separator == " "):
            raise UserError(
                f"Labels such as {joined[0]!r} may be one class, or several with {title} between them. Say which, "
                f"with --label-separator {NO_SEPARATOR} or --label-separator '{separator}'."
            )
    return None


def classes_in(label: str, separator: str | None) -> list[str]:
    """Return the classes that a label names. A list may also be written as in JSON or Python."""
    if separator is None:
        return [label]
    parts = _as_list(label)
    names = map(class_name, label.split(separator) if parts is None else parts)
    return [name for name in names if name is not None]


def find_classes(images: Images, separator: str | None) -> Classes:
    """Return the classes that the images' labels name. Among several in a cell, letter case does not matter."""
    labels = [images.classes[label] for label in np.unique(images.labels) if label != UNLABELLED]
    names = sorted({name for label in labels for name in classes_in(label, separator)})
    if separator is not None:
        names = sorted({name.casefold(): name for name in names}.values())
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"The labels name {len(names):,} classes, and a classifier takes up to {MAX_CLASSES:,}. Check "
            "--label-column. For identities, pretrain_barlow_twins.py --pairs disjoint learns an embedding."
        )
    return Classes(tuple(names), is_multi_label=separator is not None)


def targets_for(images: Images, classes: Classes, separator: str | None) -> Targets:
    """Return the targets of labelled images. A class that is not among `classes` is refused."""

    def key(name: str) -> str:
        return name.casefold() if classes.is_multi_label else name

    numbers = {key(name): number for number, name in enumerate(classes.names)}
    of_label = np.zeros((len(images.classes), len(numbers)), bool)
    for label in np.unique(images.labels).tolist():
        for name in classes_in(images.classes[label], separator):
            if key(name) not in numbers:
                raise UserError(
                    f"Images to score on have the class {name}, which none to learn from has. Give both the same "
                    "classes."
                )
            of_label[label, numbers[key(name)]] = True
    return Targets(images, torch.from_numpy(of_label))


def _as_list(label: str) -> list[object] | None:
    """Return the items of a label such as "['cat', 'dog']", or None for any other label."""
    if label.startswith("[") and label.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(label))
    return None
