"""A user's own labelled images: which of their folders or columns, and which table of classes, each task gets."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.data.images import Images, plain_images
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.label_names import likely_masks, words
from ssl_models.data.stores import JoinedStore
from ssl_models.data.volumes.slicing import sliced_labels
from ssl_models.dense.classes.built_in import BUILT_IN
from ssl_models.dense.classes.choice import FROM_LABELS, NO_TABLE
from ssl_models.dense.classes.fitting import refuse_other_numbers
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.data.volumes import sliced_with_labels
from ssl_models.dense.labels.index import LabelSource, covering_splits
from ssl_models.dense.tasks import MASK_KINDS, Task, kind_of

log = logging.getLogger(__name__)

_CHOICES_SHOWN = 8
_SOURCES_SHOWN = 20


@dataclass(frozen=True)
class UserData:
    """A `DenseSource` in any layout that `open_labelled` reads."""

    index: LabelSource

    @property
    def sources(self) -> Sequence[str]:
        """Its folders or columns of labels, in lower case."""
        return self.index.sources

    def splits(self, tasks: Sequence[Task]) -> dict[str, Callable[[], DenseImages]]:
        """Return a function for each split that opens its images with the labels of these tasks."""
        location = self.index.location
        sources = self.chosen_sources(tasks)
        for task, source in sources.items():
            if source != task.source.casefold():
                log.info(f'The labels of {task.name} are read from the "{source}" masks in {location}.')
            if task.legend is not None and task.table not in (FROM_LABELS, *BUILT_IN):
                refuse_other_numbers(task.legend, self.index.class_tables(source), location)
        return {split: partial(self.open_split, split, sources) for split in self.index.splits}

    def open_split(self, split: str, sources: Mapping[Task, str]) -> DenseImages:
        """Return a split's images, with each task's labels from the source that `sources` gives it."""
        images = self.index.images(split)
        maps = {task: LabelFiles.at(*self.index.labels(split, source, task.name)) for task, source in sources.items()}
        location = self.index.location
        return sliced_with_labels(DenseImages.of(images, maps, f"{location} ({split})" if split else str(location)))

    def candidate_sources(self, tasks: Sequence[Task]) -> dict[Task, list[str]]:
        """Return the sources that may hold each task's labels.

        A task that names a source gets only that. For one that names none, a source with a similar name will do.
        """
        named = {task.source.casefold() for task in tasks}
        unnamed = [source for source in self.sources if source not in named]
        candidates = {task: self._candidates_by_name(task, unnamed) for task in tasks}

        # The only task of masks that is still without labels may have a source of any name.
        lacking = [task for task in tasks if task.kind in MASK_KINDS and not candidates[task] and _may_guess(task)]
        if len(lacking) == 1:
            claimed = {source for sources in candidates.values() for source in sources}
            others = [source for source in unnamed if source not in claimed and not _implies_other_labels(source)]
            candidates[lacking[0]] = likely_masks(others) or ([] if self.index.kind == "column" else others)

        # Two tasks never share a source by chance.
        guesses = Counter(
            source for task, sources in candidates.items() for source in sources if source != task.source.casefold()
        )
        for task, sources in candidates.items():
            if len(sources) == 1 and guesses[sources[0]] > 1:
                candidates[task] = []
        return candidates

    def chosen_sources(self, tasks: Sequence[Task]) -> dict[Task, str]:
        """Return each task's source, or raise a `UserError` for a task that has none or several."""
        chosen = {}
        for task, sources in self.candidate_sources(tasks).items():
            if len(sources) > 1:
                choices = " or ".join(f"{task.name}:source={source}" for source in sources[:_CHOICES_SHOWN])
                raise UserError(
                    f"{self.index.location} has several kinds of labels that may be meant. Choose {choices}."
                )
            if not sources:
                raise UserError(self._why_no_source(task))
            chosen[task] = sources[0]
        return chosen

    def masks(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Images, FoundTables]]:
        """Yield each task of classes that has labels, with its masks of all splits and the tables that may be its."""
        sources = {task: source for task, source in self.chosen_sources(tasks).items() if task.has_classes}
        splits = sorted(covering_splits(self.index.splits))
        for task, source in sources.items():
            parts = [self.index.label_files(split, source, task.name) for split in splits]
            count = sum(map(len, parts))
            if count:
                masks = sliced_labels(plain_images(JoinedStore(parts), np.arange(count)))
                yield task, masks, self._tables_of(task, sources)

    def _candidates_by_name(self, task: Task, unnamed: Sequence[str]) -> list[str]:
        wanted = task.source.casefold()
        if wanted in self.sources:
            return [wanted]
        if not _may_guess(task):
            return []
        similar = [source for source in unnamed if wanted in words(source) or kind_of(source) == task.kind]
        return likely_masks(similar) or similar

    def _why_no_source(self, task: Task) -> str:
        wanted = task.source.casefold()
        available = ", ".join(self.sources[:_SOURCES_SHOWN]) or "only images"
        return self.index.why_absent(wanted) or (
            f"{self.index.location} has no {self.index.kind} {task.source} for the task {task.name}."
            f"{did_you_mean(wanted, self.sources)} It has: {available}."
        )

    def _tables_of(self, task: Task, sources: Mapping[Task, str]) -> FoundTables:
        """Return the tables that may be a task's.

        Among several tasks of classes, a table belongs to the one whose source is in its path, or that names it.
        """
        tables = self.index.class_tables(sources[task])
        are_files = any(map(suffix, tables))  # The classes of COCO's or YOLO's labels are part of them.
        if task.table is not None or not are_files:
            return tables
        named_for_task = {name: table for name, table in tables.items() if sources[task] in name.casefold()}
        if named_for_task:
            return named_for_task
        other_tasks = [other for other in sources if other != task]
        if not other_tasks:
            return tables

        claims = [sources[other] for other in other_tasks]
        claims += [str(other.table) for other in other_tasks if other.table not in (None, FROM_LABELS, NO_TABLE)]
        for name in tables:
            if not any(claim.casefold() in name.casefold() for claim in claims):
                raise UserError(
                    f"Several tasks have classes, and nothing says whose table {name} is. "
                    f"Give {task.name}:table={name} or {task.name}:table=none."
                )
        return {}


def _may_guess(task: Task) -> bool:
    """Return whether a task's source is only its name, and so not one that the user chose."""
    return task.source.casefold() == task.name.casefold()


def _implies_other_labels(source: str) -> bool:
    """Return whether a source is named for another kind of labels than classes, as depth_maps is."""
    return any(kind_of(word) not in (None, "classes") for word in (source, *words(source)))
