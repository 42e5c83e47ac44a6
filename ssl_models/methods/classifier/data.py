"""A classifier's images, in three parts: to train on, to choose and calibrate by, and to score on."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ssl_models.core.distributed import local_process_count, on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.data import SourceConfig
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.gpu_transfer import send_without_waiting
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.sources.opening import open_train_and_evaluation
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.holdout import FOR_CLASSES, HoldOut, Needs, choose_groups, group_numbers
from ssl_models.data.splits.look_alikes import find_look_alikes, with_look_alikes
from ssl_models.evaluation.protocols.classes import (
    images_to_score_on,
    listed_in,
    places_in_class,
    require_classes,
    without_unlabelled,
)
from ssl_models.methods.classifier.config import ClassifierConfig, LabelledDataConfig
from ssl_models.methods.classifier.labels import Part, choose_separator, find_classes, targets_for
from ssl_models.training.saving.training_images import checksums_learned_by
from ssl_models.training.saving.untraced_runs import refuse_untraced_runs
from ssl_models.weights.classifiers import Classes

log = logging.getLogger(__name__)

_FOR_TESTING = Needs(min_images=30, max_share=0.4)
"""Fewer images would give a vaguer score than cross-validation does, and are too dear to leave out of training."""
_FOR_VALIDATION = Needs(min_images=10, max_share=0.4)


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The labelled images of a run, divided."""

    classes: Classes
    train: Part
    validation: Part | None
    """These choose the epoch and calibrate the confidences."""
    test: Part | None
    """These have no say in the classifier."""
    division: Division[Images]
    """Its `train` has the images for validation too."""


@dataclass(frozen=True, kw_only=True)
class ClassifierData(TrainingData):
    """The `RunData` of a classifier."""

    parts: Parts

    def targets_of(self, batch: ImageBatch) -> Tensor:
        """Return the (B, K) booleans of a training batch, on its device."""
        return send_without_waiting(self.parts.train[batch.indices], batch.keys.device)

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        summary = {**super().summary(config), "classes": len(self.parts.classes.names)}
        return summary if self.evaluation else {**summary, "evaluated_on": "its training images, held out in turn"}


def divide_labelled(config: ClassifierConfig, earlier_run: Mapping[str, Any] | None) -> Parts:
    """Open the data, leave out the images without a label, and divide the others. All processes call it."""
    settings = config.data
    split, labelled, given_test = _open_labelled(settings)
    separator = choose_separator(labelled.classes, settings.label_separator)
    classes = find_classes(labelled, separator)
    require_classes(len(classes.names), settings.data)
    _refuse_repeated_images(labelled)
    labelled = _with_look_alikes(labelled)
    if given_test is not None:
        given_test = _labelled_test(given_test, labelled, classes)

    def by_rarest_class(images: Images) -> Images:
        return targets_for(images, classes, separator).by_rarest_class()

    def hold_out(share: float | None, needs: Needs) -> Callable[[Images], HoldOut]:
        return lambda images: choose_groups(by_rarest_class(images), share, needs)

    test_needs = _FOR_TESTING if settings.holdout_share is None else FOR_CLASSES
    seen = checksums_learned_by(config.network.weights)
    outer = divide(labelled, given_test, hold_out(settings.holdout_share, test_needs), earlier_run, seen=seen)
    if given_test is None and not outer.is_recalled:  # Cross-validation also scores on a part of the data.
        refuse_untraced_runs(settings.data, config.network.weights)
    learned = labelled if given_test is not None else _all_but(labelled, outer.evaluation)
    if settings.labels_per_class is not None:
        places = places_in_class(by_rarest_class(learned).labels, config.run.seed)
        learned = learned.take(np.flatnonzero(places < settings.labels_per_class))

    earlier_validation = None
    if earlier_run is not None and outer.is_recalled:
        earlier_validation = {**earlier_run, "split": outer.record["validation"]}
    inner = divide(learned, None, hold_out(settings.validation_share, _FOR_VALIDATION), earlier_validation, seen=seen)
    division = replace(outer, train=learned, record={**outer.record, "validation": inner.record})

    def as_part(images: Images) -> Part:
        cached = images.in_memory(local_process_count()) if settings.cache_in_memory else images
        return Part(cached, targets_for(images, classes, separator).of_label, group_numbers(images))

    parts = Parts(
        classes=classes,
        train=as_part(_all_but(learned, inner.evaluation)),
        validation=None if inner.evaluation is None else as_part(inner.evaluation),
        test=None if outer.evaluation is None else as_part(outer.evaluation),
        division=division,
    )
    _tell(parts, f"{settings.data} ({split})" if split else str(settings.data))
    return parts


def classifier_data(parts: Parts, config: LabelledDataConfig, preprocessing: Preprocessing) -> ClassifierData:
    """Return the run's data, whose batches are decoded as `preprocessing` says."""
    return ClassifierData(
        train=parts.train.images,
        evaluation=None if parts.test is None else parts.test.images,
        samples=parts.division.samples,
        value_map=preprocessing.reading,
        canvas_size=config.canvas_for(preprocessing.image_size),
        learns_labels=True,
        division=parts.division,
        parts=parts,
    )


def _open_labelled(config: LabelledDataConfig) -> tuple[str, Images, Images | None]:
    """Return the training split's name, its images that have a label, and any images that are set apart for scores."""
    split, train, evaluation = open_train_and_evaluation(config)
    if config.subset is not None:
        train = listed_in(train, Path(config.subset).expanduser())
    train = without_unlabelled(train, "to learn from")
    train = train.only(np.arange(len(train)))  # This drops the labels that no image has any longer.
    is_unasked = config.eval_data is None and config.eval_split is None
    if evaluation is not None and is_unasked and not _has_labels(evaluation, train):
        log.info(f"The split of {config.data} for evaluation has no labels, so it is not used.")
        evaluation = None
    return split, train, evaluation


def _with_look_alikes(images: Images) -> Images:
    """Group the look-alikes once, for both hold-outs and for cross-validation. The main process finds them."""
    first_of_group = on_main(lambda: find_look_alikes(images).tolist())
    return with_look_alikes(images, np.array(first_of_group))


def _all_but(images: Images, held_out: Images | None) -> Images:
    """Return the images that are not held out. So one that --weights have learned, and that is not scored, is used."""
    return images if held_out is None else images.take(np.flatnonzero(~np.isin(images.rows, held_out.rows)))


def _has_labels(evaluation: Images, train: Images) -> bool:
    return bool((evaluation.labels != UNLABELLED).any() or (evaluation.labels_in(train.classes) != UNLABELLED).any())


def _labelled_test(test: Images, train: Images, classes: Classes) -> Images:
    if not _has_labels(test, train):
        raise UserError("The images to score on have no labels. Give labelled ones, or none.")
    if classes.is_multi_label:  # A set of classes may well be one that no training image has.
        return without_unlabelled(test, "to score on")
    return images_to_score_on(test, train)


def _refuse_repeated_images(images: Images) -> None:
    """Refuse a list that names an image in several rows with other labels: it may mean all of them, or disagree."""
    label_of_name: dict[str, int] = {}
    for index, label in enumerate(images.labels.tolist()):
        earlier = label_of_name.setdefault(images.name(index), label)
        if earlier != label:
            both = f"{images.classes[earlier]};{images.classes[label]}"
            raise UserError(
                f"{images.name(index)} is listed twice, with other labels. Keep one row. If the image has both "
                f"classes, join them in that row's cell, as in {both}."
            )


def _tell(parts: Parts, source: str) -> None:
    kind = "classes, of which an image may have several," if parts.classes.is_multi_label else "classes"
    clauses = [f"Data: {len(parts.train.images):,} images in {len(parts.classes.names):,} {kind} from {source}"]
    record = parts.division.record
    for targets, purpose, choice in (
        (parts.validation, "validation", record["validation"]),
        (parts.test, "the final scores", record),
    ):
        if targets is None:
            clauses.append(f"none for {purpose}")
        elif choice["held_out"]:
            clauses.append(f"{len(targets.images):,} held out for {purpose} ({choice['description']})")
        else:
            clauses.append(f"{len(targets.images):,} others for {purpose}")
    log.info("; ".join(clauses) + ".")
