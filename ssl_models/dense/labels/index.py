"""The index of images with dense labels, which is the same whatever layout they came from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial

import numpy as np

from ssl_models.data.images import MISSING, Images, plain_images
from ssl_models.data.index import WHOLE, Index, texts
from ssl_models.data.sources.layout import parts_of
from ssl_models.data.stores import JoinedStore, Rows, Store
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.labels.readers import LabelReader


class LabelSource:
    """An index with a column of label files for each of its `sources`, and the tables of classes that come with it.

    Attributes:
        kind: What holds one source, for messages: "folder", "column", "COCO file" or "YOLO folder".
        sources: The names of its folders or columns of labels, in lower case.
        class_tables: Returns the tables that come with a source, by their names.
        why_absent: Returns why a folder that is there is not among the `sources`, or None.
        table_files: Where its tables of classes are, if they are files.
    """

    def __init__(
        self,
        index: Index,
        kind: str,
        class_tables: Callable[[str], FoundTables],
        why_absent: Callable[[str], str | None] = lambda _: None,
        table_files: Sequence[str] = (),
        references: Mapping[str, str] = {},
    ) -> None:
        """`references` says how an index file names each source whose labels are no files of their own."""
        self.location = index.location
        self.kind = kind
        self.sources = list(index.label_files)
        self.class_tables = class_tables
        self.why_absent = why_absent
        self.table_files = table_files
        self._references = references
        self._parts = {split: cache(part) for split, part in parts_of(index, has_classes=False).items()}

    @property
    def splits(self) -> Collection[str]:
        """The names of its splits."""
        return self._parts.keys()

    def cell(self, source: str, label_name: str) -> str:
        """Return how an index file names a label: by its file or, if it has none, by the data set that holds it."""
        return self._references.get(source, label_name)

    def images(self, split: str) -> Images:
        """Return the images of a split."""
        return self._parts[split]().images()

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        """Return a store, and the row there of each image's label, or MISSING. `task` may end a label's name."""
        return self._parts[split]().label_files[source](task)

    def label_files(self, split: str, source: str, task: str) -> Images:
        """Return the label files of a split, without gaps for the images that have none."""
        store, rows = self.labels(split, source, task)
        return plain_images(store, rows[rows != MISSING])


def index_of(reader: LabelReader) -> Index:
    """Join the reader's splits, one after another, into one index."""
    splits = covering_splits(reader.splits)
    parts = [reader.images(split) for split in splits]
    store, rows = join_rows([(part.store, part.rows) for part in parts])

    @cache
    def label_files(source: str, task: str) -> tuple[Store, Rows]:
        return join_rows([reader.labels(split, source, task) for split in splits])

    return Index(
        location=str(reader.location),
        store=store,
        rows=rows,
        paths=texts(path for split in splits for path in reader.paths(split)),
        splits=None if splits == [WHOLE] else texts(splits).repeat([len(part) for part in parts]),
        groups=texts(group for split in splits for group in reader.groups(split)) if reader.has_groups else None,
        label_files={source: partial(label_files, source) for source in reader.sources},
    )


def covering_splits(splits: Collection[str]) -> list[str]:
    """Return the splits that together hold all images. Where there is one named WHOLE, it does so alone."""
    return [WHOLE] if WHOLE in splits else list(splits)


def join_rows(parts: Sequence[tuple[Store, Rows]]) -> tuple[Store, Rows]:
    """Return one store, and in it the rows of all parts, of which any may be MISSING."""
    rows = np.concatenate([part_rows for _, part_rows in parts])
    first_store, _ = parts[0]
    if all(store is first_store for store, _ in parts):
        return first_store, rows
    joined = JoinedStore([plain_images(store, part_rows[part_rows != MISSING]) for store, part_rows in parts])
    return joined, number_present(rows != MISSING)


def number_present(is_present: np.ndarray) -> Rows:
    """Return 0, 1, 2 and so on where a boolean array is true, and MISSING elsewhere."""
    return np.where(is_present, is_present.cumsum() - 1, MISSING)
