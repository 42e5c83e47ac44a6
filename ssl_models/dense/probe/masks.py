"""The dense probe's flags as a task of the kind `classes`, whose images and masks are opened as for training."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, Images
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import (
    MASK_NAMES,
    Parts,
    below_shared_folder,
    is_mask_name,
    likely_masks,
    match_labels,
)
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.locating import locate
from ssl_models.data.sources.opening import Source, every_image, open_source, refuse_table_settings
from ssl_models.data.sources.split_names import evaluation_split, scored_split, training_split
from ssl_models.data.splits.copies import without_copies
from ssl_models.dense.classes.cells import MOST_VALUE
from ssl_models.dense.classes.choice import FROM_LABELS, choose_classes, log_classes
from ssl_models.dense.classes.declared import Declared, Remedies
from ssl_models.dense.classes.fitting import refuse_other_numbers
from ssl_models.dense.classes.legend import WHITE
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.data.user_data import UserData
from ssl_models.dense.data.volumes import sliced_with_labels
from ssl_models.dense.labels.index import LabelSource
from ssl_models.dense.labels.opening import open_labelled
from ssl_models.dense.labels.pairing import LABEL_SUFFIXES
from ssl_models.dense.labels.palettes import check_palettes
from ssl_models.dense.tasks import Task
from ssl_models.evaluation.config import EvaluationConfig, MasksConfig
from ssl_models.training.saving.training_images import checksums_learned_by

log = logging.getLogger(__name__)

MASK_VALUES = MOST_VALUE + 1
"""How many different numbers a mask may store."""

_TASK = Task(name="segmentation", kind="classes", source="masks", weight=1.0, classes=MASK_VALUES)
"""The probe's task until its classes are chosen. Without a legend, every number is a class as it is stored."""

_REMEDIES = Remedies(
    table_flag="--class-table ",
    for_unlisted_zero="Add a row for it if it is a background to learn, or give --ignore-value 0.",
    for_mixed_values="To score them as they are, list them in a --class-table.",
)


class _MaskedSource(NamedTuple):
    """The images of one location with their masks."""

    splits: Collection[str]
    open_split: Callable[[str], DenseImages]
    tables: FoundTables


def open_masked(config: EvaluationConfig) -> tuple[DenseImages, DenseImages]:
    """Return the images to learn from and those to score on, each with the one task. All processes call it."""
    data = config.data
    train_location = str(data.data)
    eval_location = data.eval_data or train_location

    @cache
    def open_location(location: str, masks_location: str | None) -> _MaskedSource:
        flag = "--data" if location == train_location else "--eval-data"
        if masks_location is None:
            return _with_masks_inside(config, location, flag)
        return _with_masks_elsewhere(config, location, flag, masks_location)

    train_source = open_location(train_location, config.masks.masks)
    eval_source = open_location(eval_location, config.masks.eval_masks or config.masks.masks)
    choose_eval_split = scored_split if data.eval_data else evaluation_split
    eval_split = choose_eval_split(eval_source.splits, data.eval_split, eval_location)
    if eval_split is None:
        raise UserError(
            f"Give images and masks to score on as --eval-data; {train_location} has no validation or test split."
        )
    train = train_source.open_split(training_split(train_source.splits, data.split, train_location))
    scored = eval_source.open_split(eval_split)
    log.info(f"Data: {len(train):,} images with masks to learn from; {len(scored):,} to score on.")

    task = _task_for(train.maps[_TASK].files, train_source.tables, config.masks)
    if task.legend is not None:
        refuse_other_numbers(task.legend, eval_source.tables, eval_location)
    if task.legend is None or not task.legend.by_colour:
        check_palettes(train.maps[_TASK].files, scored.maps[_TASK].files)
    scored, _ = without_copies(train, scored, checksums_learned_by(*config.all_weights))
    train, scored = train.with_tasks([task]), scored.with_tasks([task])
    if data.tile_size:
        return train.tiled(data.tile_size), scored.tiled(data.tile_size)
    return train, scored


def ignored_value(task: Task) -> int:
    """Return the value that `stored_mask` gives to pixels without a class."""
    return -1 if task.ignore is None else int(task.ignore)


def stored_mask(images: DenseImages, index: int, image_size: tuple[int, int]) -> np.ndarray:
    """Return an image's (H, W) mask at its own size, with each class as the number under which it is reported."""
    (task,) = images.tasks
    try:
        classes = images.label(task, index, image_size)[..., 0]
    except BrokenImage as error:
        raise UserError(f"The mask of {images.name(index)} cannot be read: {error}. Fix or remove it.") from None
    is_known = ~np.isnan(classes)
    indices = np.nan_to_num(classes).astype(np.int64)
    values = indices if task.legend is None else task.legend.values[indices]
    return np.where(is_known, values, ignored_value(task))


def _task_for(masks: Images, tables: FoundTables, config: MasksConfig) -> Task:
    """Return the task with the classes that --class-table, --ignore-value and the masks give."""
    declared = Declared(
        remedies=_REMEDIES,
        table=config.class_table,
        ignore=WHITE if config.ignore_value is None else config.ignore_value,
        ignore_is_given=config.ignore_value is not None,
    )
    chosen = choose_classes(masks, tables, declared)
    if chosen.legend is None:
        # Training would now list the numbers in use. The probe needs no list, and so scores even a class that only
        # the masks to score on have.
        return replace(_TASK, ignore=chosen.ignore)
    log_classes("The masks have", "their values" if chosen.origin == FROM_LABELS else chosen.origin, chosen.legend)
    return replace(_TASK, classes=len(chosen.legend.classes), ignore=chosen.ignore, legend=chosen.legend)


def _with_masks_inside(config: EvaluationConfig, location: str, flag: str) -> _MaskedSource:
    """Open a location whose masks lie in a folder or column beside the images."""
    mask_column = config.masks.mask_column
    are_named_like_masks = mask_column is None or is_mask_name(mask_column.casefold())
    index = open_labelled(location, flag, config.data, for_masks=are_named_like_masks)
    source = _source_of_masks(index, mask_column, location)
    log.info(f"The masks of {location} are those of the {index.kind} {source}.")
    task_of_source = replace(_TASK, name=source)  # A label's name may end in its task's.

    def open_split(split: str) -> DenseImages:
        return UserData(index).open_split(split, {task_of_source: source}).with_tasks([_TASK])

    return _MaskedSource(index.splits, open_split, index.class_tables(source))


def _source_of_masks(index: LabelSource, mask_column: str | None, location: str) -> str:
    """Return the folder or column that --mask-column names or, without it, the one that is named like masks."""
    if mask_column is not None:
        candidates = [source for source in index.sources if source == mask_column.casefold()]
    else:
        candidates = list(filter(is_mask_name, index.sources)) or likely_masks(index.sources)
        if not candidates and index.kind == "folder":
            candidates = index.sources

    if len(candidates) == 1 or (candidates and index.kind == "column"):
        return next((name for name in MASK_NAMES if name in candidates), candidates[0])
    if not candidates:
        for name in ("masks", "annotations", "labels"):
            reason = index.why_absent(name)
            if reason:
                raise UserError(reason)
    choices = ", ".join(candidates or index.sources) or "none has a usual name"
    other_remedy = " Or give --masks." if index.kind == "folder" else ""
    raise UserError(
        f"{location} needs one {index.kind} named {mask_column or 'masks'}. "
        f"Choose with --mask-column: {choices}.{other_remedy}"
    )


def _with_masks_elsewhere(config: EvaluationConfig, location: str, flag: str, masks_location: str) -> _MaskedSource:
    """Open a location of images whose masks are in the place that --masks or --eval-masks gives."""
    image_source = open_source(location, config.data, flag, slices_volumes=False)
    if image_source.is_table:
        raise UserError(f"{location} is a table, so its masks come from --mask-column. Leave out {masks_location}.")
    refuse_table_settings(config.data, image_source)
    refuse_unused(config.masks, "mask_column", "masks within --data, and no --masks")
    mask_source, tables = _open_masks(config, masks_location)

    def open_split(split: str) -> DenseImages:
        images = image_source.splits[split]()
        masks = mask_source.splits[split]() if split in mask_source.splits else every_image(mask_source)
        mask_indices = match_labels(_path_parts(images), _path_parts(masks), masks.name)
        labels = LabelFiles(masks, mask_indices).take(np.arange(len(images)))  # Without the masks that no image has.
        if (mask_indices == MISSING).all():
            raise UserError(
                f"No image has a mask in {masks_location}. The mask of a.jpg is a.png, a_mask.png or a.npy."
            )
        return sliced_with_labels(DenseImages.of(images, {_TASK: labels}, location))

    return _MaskedSource(image_source.splits, open_split, tables)


def _open_masks(config: EvaluationConfig, location: str) -> tuple[Source, FoundTables]:
    """Return the splits of a location that holds only masks, and the tables of classes among them."""
    located = locate(location, streaming=False, flag="--masks")
    tables: FoundTables = {}
    if isinstance(located, Listing):
        tables = tables_in(located)
        rows = [row for row, path in enumerate(located.paths) if suffix(path) in LABEL_SUFFIXES]
        if rows:
            paths = texts(located.paths[row] for row in rows)
            index = Index(location=location, store=located.store, rows=np.array(rows), paths=paths)
            return Source(splits_of(index.sorted_by_path())), tables
    return open_source(location, replace(config.data, name_pattern=None), "--masks"), tables


def _path_parts(files: Images) -> list[Parts]:
    """Return each file's path below their shared folder. An archive, which a colon follows, counts as a folder."""
    return below_shared_folder([files.name(index).replace(":", "/") for index in range(len(files))])
