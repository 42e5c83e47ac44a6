"""The images and masks of the dense probe."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, Images, Rows, Store, plain_images
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import (
    MASK_NAMES,
    below_shared_folder,
    is_mask_name,
    likely_masks,
    match_labels,
)
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.locating import locate
from ssl_models.data.sources.opening import Source, every_image, open_source, refuse_table_settings
from ssl_models.data.sources.split_names import evaluation_split, scored_split, training_split
from ssl_models.data.splits.division import without_copies
from ssl_models.dense.classes.choice import Declared, choose_table, ignored_by, refuse_other_numbers, tell_classes
from ssl_models.dense.classes.legend import WHITE, Legend
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.classes.values import (
    black_and_white,
    count_values,
    is_white_a_class,
    refuse_mixed_values,
    stored_classes,
)
from ssl_models.dense.labels.files import WrongLabel, check_palettes, check_shape, read_classes
from ssl_models.dense.labels.index import open_labelled
from ssl_models.dense.labels.pairing import LABEL_SUFFIXES
from ssl_models.evaluation.config import EvaluationConfig, MasksConfig

log = logging.getLogger(__name__)

MASK_VALUES = 1 << 16
_NO_VALUE = -1


@dataclass(frozen=True)
class MaskedImages:
    images: Images
    masks: Images
    """In the same order."""
    tables: FoundTables
    """Those that come with the masks."""
    legend: Legend | None = None
    ignore: int = _NO_VALUE
    """The value of pixels without a class."""

    @classmethod
    def of(cls, images: Images, store: Store, rows: Rows, location: str, tables: FoundTables) -> "MaskedImages":
        """Those of `images` whose row in the masks' store is not MISSING."""
        if not len(kept := np.flatnonzero(rows != MISSING)):
            raise UserError(f"No image has a mask in {location}. The mask of a.jpg is a.png, a_mask.png or a.npy.")
        if len(kept) < len(images):
            log.info(
                f"{len(images) - len(kept):,} of {len(images):,} images have no mask in {location}, and are left out."
            )
        return cls(images.take(kept), plain_images(store, rows[kept]), tables)

    def without_copies_of(self, learned: Images) -> "MaskedImages":
        """All processes call it."""
        images, _ = without_copies(learned, self.images)
        return replace(self, images=images, masks=self.masks.take(np.isin(self.images.rows, images.rows).nonzero()[0]))

    def mask(self, index: int, image_size: tuple[int, int]) -> np.ndarray:
        """(H, W) classes, at the mask's own size."""
        name = self.masks.name(index)
        try:
            if self.legend is not None:
                found = read_classes(
                    self.legend, self.masks.read(index), name, self.ignore if self.ignore >= 0 else None
                )
                check_shape(found.shape, image_size, self.images.name(index))
                return np.append(self.legend.values, self.ignore)[np.nan_to_num(found, nan=-1).astype(np.intp)]
            values = stored_classes(self.masks.read(index), name)
            check_shape(values.shape, image_size, self.images.name(index))
            if ((values < 0) | (values >= MASK_VALUES) | (np.floor(values) < values)).any():
                raise WrongLabel(f"must hold whole numbers from 0 to {MASK_VALUES - 1:,}")
        except BrokenImage as error:
            raise UserError(f"The mask {name} cannot be read: {error}. Fix or remove it.") from None
        except WrongLabel as error:
            raise UserError(f"The mask {name} {error}.") from None
        return np.nan_to_num(values, nan=self.ignore).astype(np.int64)


_Splits = tuple[Collection[str], Callable[[str], MaskedImages]]
"""Their names, and what opens one."""


def open_masked(config: EvaluationConfig) -> tuple[MaskedImages, MaskedImages]:
    data, location = config.data, str(config.data.data)

    @cache
    def source(place: str, masks: str | None) -> _Splits:
        flag = "--data" if place == location else "--eval-data"
        return _beside(config, place, flag) if masks is None else _apart(config, place, flag, masks)

    held_location = data.eval_data or location
    splits, open_train = source(location, config.masks.masks)
    held_splits, open_held = source(held_location, config.masks.eval_masks or config.masks.masks)
    held_split = (scored_split if data.eval_data else evaluation_split)(held_splits, data.eval_split, held_location)
    if held_split is None:
        raise UserError(
            f"Give images and masks to score on as --eval-data; {location} has no validation or test split."
        )
    train, held = open_train(training_split(splits, data.split, location)), open_held(held_split)
    log.info(f"Data: {len(train.images):,} images with masks to learn from; {len(held.images):,} to score on.")
    legend, ignore = _classes_of(train, config.masks)
    if legend is not None:
        refuse_other_numbers(legend, held.tables, held_location)
    if legend is None or not legend.by_colour:
        check_palettes(train.masks, held.masks)
    train, held = (replace(x, legend=legend, ignore=ignore) for x in (train, held))
    return train, held.without_copies_of(train.images)


def _classes_of(train: MaskedImages, config: MasksConfig) -> tuple[Legend | None, int]:
    """Return the masks' legend, unless their numbers are the classes as they are, and the value of unknown pixels."""
    is_given = config.ignore_value is not None
    ignore = WHITE if config.ignore_value is None else config.ignore_value
    declared = Declared(
        how="--class-table ",
        how_for_zero="Add a row for it if it is a background to learn, or give --ignore-value 0.",
        table=config.class_table,
        ignore=ignore,
        ignore_is_given=is_given,
    )
    found = choose_table(train.masks, train.tables, declared)
    if found is None:
        counts = count_values(train.masks)
        two_tones = None if config.ignore_value in (0, WHITE) else black_and_white(counts)
        if two_tones is None:
            refuse_mixed_values(counts, train.masks.name(0), "To score them as they are, list them in a --class-table.")
            return None, _NO_VALUE if not is_given and is_white_a_class(counts) else ignore
        found = "their values", two_tones
    origin, legend = found
    tell_classes("The masks have", origin, legend)
    return legend, _NO_VALUE if ignored_by(legend, declared) is None else ignore


def _beside(config: EvaluationConfig, location: str, flag: str) -> _Splits:
    """Where the masks lie in a folder or column beside the images'."""
    found, column = open_labelled(location, flag, config.data, for_masks=True), config.masks.mask_column
    if column is None:
        names = list(filter(is_mask_name, found.sources)) or likely_masks(found.sources)
        names = names or list(found.sources if found.kind == "folder" else ())
    else:
        names = [x for x in found.sources if x == column.casefold()]
    if not names and (reason := next(filter(None, map(found.why_absent, ("masks", "annotations", "labels"))), None)):
        raise UserError(reason)
    if not names or (len(names) > 1 and found.kind != "column"):
        raise UserError(
            f"{location} needs one {found.kind} named {column or 'masks'}. Choose with --mask-column: "
            f"{', '.join(names or found.sources) or 'it has none'}.{' Or give --masks.' * (found.kind == 'folder')}"
        )
    name = next((x for x in MASK_NAMES if x in names), names[0])
    log.info(f"The masks of {location} are those of the {found.kind} {name}.")
    return found.splits, lambda split: MaskedImages.of(
        found.images(split), *found.labels(split, name, name), location, found.class_tables(name)
    )


def _apart(config: EvaluationConfig, location: str, flag: str, masks: str) -> _Splits:
    """Where --masks gives their place."""
    source = open_source(location, config.data, flag)
    if source.is_table:
        raise UserError(f"{location} is a table, so its masks come from --mask-column. Leave out {masks}.")
    refuse_table_settings(config.data, source)
    refuse_unused(config.masks, "mask_column", "masks within --data, and no --masks")
    files = locate(masks, streaming=False, flag="--masks")
    if isinstance(files, Listing) and (rows := [at for at, x in enumerate(files.paths) if suffix(x) in LABEL_SUFFIXES]):
        index = Index(location=masks, store=files.store, rows=np.array(rows), paths=texts(files.paths[x] for x in rows))
        found = Source(splits_of(index.sorted_by_path()))
    else:
        found = open_source(masks, replace(config.data, name_pattern=None), "--masks")

    def open_split(split: str) -> MaskedImages:
        images, labels = source.splits[split](), found.splits[split]() if split in found.splits else every_image(found)
        keys = [below_shared_folder([x.name(at).replace(":", "/") for at in range(len(x))]) for x in (images, labels)]
        places = match_labels(keys[0], keys[1], labels.name)
        tables = tables_in(files) if isinstance(files, Listing) else {}
        return MaskedImages.of(images, labels.store, np.append(labels.rows, MISSING)[places], masks, tables)

    return source.splits, open_split
