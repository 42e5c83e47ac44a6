"""The labelled images of the protocols that classify: knn, quick_probe, logistic, linear and finetune."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.sources.opening import open_train_and_evaluation
from ssl_models.data.sources.path_lists import listed_paths
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.holdout import FOR_CLASSES, choose_unlike_groups
from ssl_models.data.splits.identities import places_in_runs
from ssl_models.data.stores import Rows
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.training.saving.training_images import checksums_learned_by
from ssl_models.training.saving.untraced_runs import refuse_untraced_runs

log = logging.getLogger(__name__)


def divide_classes(config: EvaluationConfig) -> Division[Images]:
    """Return the images to learn from and those to score on, all labelled with the same numbering of the classes.

    The division's `evaluation` is never None. All processes must call this.
    """
    _, train, evaluation = open_train_and_evaluation(config.data)
    hold_out = partial(choose_unlike_groups, share=config.data.holdout_share, needs=FOR_CLASSES)
    seen = checksums_learned_by(*config.all_weights)
    division = divide(train, evaluation, hold_out, stored_identity(config), seen=seen)
    if division.evaluation is None:
        raise UserError(f"There is nothing to score on. {division.remedy}")
    if division.holds_out_anew:
        refuse_untraced_runs(config.data.data, *config.all_weights)
    if division.record["held_out"]:
        log.info(f"Held out to score on: {division.record['description']}.")

    train = _images_to_learn_from(division.train, config)
    evaluation = images_to_score_on(division.evaluation, train)
    log.info(
        f"Data: {len(train):,} images in {len(train.classes):,} classes to learn from; {len(evaluation):,} to score on."
    )
    return replace(division, train=train, evaluation=evaluation)


def copy_count_entry(copies: int) -> dict[str, int]:
    """Return a report's entry for the images that were not scored because training has `copies` of them, if any."""
    return {"shared_images": copies} if copies else {}


def require_classes(count: int, location: str | None) -> None:
    """Refuse data with fewer than two classes."""
    if count < 2:
        raise UserError(
            f"--data {location} has {'only one class' if count else 'no labels'}, and fewer than 2 classes cannot be "
            "told apart. Give each class a folder of its own, or name a table's column with --label-column, or take "
            "the classes from the files' names with --name-pattern."
        )


def share_of_each_class(images: Images, percent: float, seed: int) -> Images:
    """Return a random `percent` of each class, and at least one image of each.

    With the same `seed`, a smaller share is part of a larger one.
    """
    quota_of_class = np.maximum(1, np.round(np.bincount(images.labels) * percent / 100))
    return images.take(np.flatnonzero(places_in_class(images.labels, seed) < quota_of_class[images.labels]))


def places_in_class(labels: Rows, seed: int) -> Rows:
    """Return each image's place, from 0, in a random order of the images that have its label."""
    random_keys = hash_keys(Purpose.SUBSET, seed, np.arange(len(labels)))
    by_class = np.lexsort((random_keys, labels))
    places = np.zeros(len(labels), np.int64)
    places[by_class] = places_in_runs(labels[by_class])
    return places


def listed_in(images: Images, file: Path) -> Images:
    """Return the images whose paths end as a line of `file` does. SimCLR's subsets list bare file names."""
    listed = set(listed_paths(file, "--subset"))
    index_by_ending: dict[str, int] = {}
    for index in range(len(images)):
        parts = images.name(index).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        for ending in listed.intersection(endings):
            if ending in index_by_ending:
                raise UserError(f"--subset {file} lists {ending}, and several images have that name. Add its folder.")
            index_by_ending[ending] = index
    missing = sorted(listed - set(index_by_ending))
    if missing:
        raise UserError(f"--subset {file} lists {len(missing):,} image(s) that --data lacks, such as {missing[0]}.")
    return images.take(np.unique(list(index_by_ending.values())))


def _images_to_learn_from(train: Images, config: EvaluationConfig) -> Images:
    """Return the labelled training images that --subset and --label-percent leave."""
    if config.classes.subset is not None:
        train = listed_in(train, Path(config.classes.subset).expanduser())
    # `only` drops the classes that have no image left.
    train = train.only(np.arange(len(train)))
    train = without_unlabelled(train, "to learn from")
    require_classes(len(train.classes), config.data.data)
    return share_of_each_class(train, config.classes.label_percent, config.run.seed)


def images_to_score_on(evaluation: Images, train: Images) -> Images:
    """Return the labelled evaluation images, with their classes numbered as in `train`."""
    labels = evaluation.labels_in(train.classes)
    if labels.max() == UNLABELLED:
        raise UserError(
            f"The images to score on have none of the classes of --data, such as {train.classes[0]}. "
            "For unseen people, animals or products, use --protocol identities."
        )
    _refuse_unknown_classes(evaluation, labels)
    relabelled = Images(evaluation.store, evaluation.rows, labels, train.classes)
    return without_unlabelled(relabelled, "to score on")


def _refuse_unknown_classes(evaluation: Images, labels_in_train: Rows) -> None:
    """Refuse images of a class that cannot be predicted, since to leave them out would raise the score."""
    is_unknown = (labels_in_train == UNLABELLED) & (evaluation.labels != UNLABELLED)
    unknown_labels = evaluation.labels[is_unknown]
    if len(unknown_labels):
        name = evaluation.classes[unknown_labels[0]]
        raise UserError(
            f"{len(unknown_labels):,} image(s) to score on have a class that none to learn from has, such as {name}. "
            f"Give both the same classes, or leave those out, as with --exclude {name}."
        )


def without_unlabelled(images: Images, purpose: str) -> Images:
    """Return the images that have a label, and log how many do not. `purpose` is a phrase such as "to score on"."""
    labelled = np.flatnonzero(images.labels != UNLABELLED)
    if 0 < len(labelled) < len(images):
        log.info(f"{len(images) - len(labelled):,} images {purpose} have no label, and are left out.")
    return images.take(labelled)
